"""Asks a model for a web page, runs it, and has its problems fixed.

`loop` has the rounds, `asking` the requests, `checks` the visit in a browser, and `output` the user's file.
"""
