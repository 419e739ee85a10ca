"""JSON schemas, under one rule: the grammar never bars a value that the schema allows.

Where a grammar cannot be exact it is looser, and the finished value is validated. `document` reads a schema, `branches`
takes its logic apart, `compiler` writes the grammar in a `notation`, and `validation` has the last word.
"""
