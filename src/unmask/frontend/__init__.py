"""From a checked request to a running answer: a prompt and a decoder on the way in, text and frames on the way out."""
