"""Speed and quality of any OpenAI-style endpoint, seen from outside: these are HTTP clients that know no engine."""
