"""`unmask eval`: scores, each with its count, its interval and the speed of the same run."""
