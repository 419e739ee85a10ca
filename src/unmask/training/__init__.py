"""`unmask train` and `unmask convert`: a model writes answers, and one trainer pursues either objective on them."""
