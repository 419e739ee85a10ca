"""Draws values for a JSON schema, knowing nothing of the grammar. jsonschema decides which of them are valid."""

import json
import re
import re._parser
from decimal import Decimal

import jsonschema
import referencing
from llguidance import LLMatcher, LLTokenizer

TEXTS = ["", "a", "two words", 'q"\\/\n', "é한🌍", "x" * 40, "0"]
NUMBERS = [0, 1, -1, 7, 12, 100, 2**63 - 1, 10**30, 0.5, -2.25, 1e-7, 19.99]
FORMATS = {
    "date-time": ["2024-02-29T23:59:59Z", "1999-12-31t00:00:00.123+05:30"],
    "date": ["2024-02-29"],
    "time": ["08:30:00Z"],
    "duration": ["P1DT2H", "PT1H30S", "PT0.5S"],
    "email": ["a@b.example", '"a b"@c.example', "é@ü.example"],
    "hostname": ["localhost", "a-b.example."],
    "ipv4": ["10.0.0.255"],
    "ipv6": ["::1", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8", "fe80::"],
    "uri": ["https://u@a.example:8/b?c=%20#d", "urn:a:b", "http://[::ffff:1.2.3.4]/"],
    "uri-reference": ["../a", "#b", "", "https://a.example"],
    "uuid": ["123E4567-e89b-12d3-a456-426614174000"],
}
BYTES = LLTokenizer("byte")


def is_valid(schema, value):
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    formats = jsonschema.Draft202012Validator.FORMAT_CHECKER
    return kind(schema, format_checker=formats, registry=referencing.Registry()).is_valid(value)


def spelt(value):
    """As JSON, with each number written out."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{spelt(name)}: {spelt(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(spelt, value)) + "]"
    return f"{Decimal(str(value)):f}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def acceptor(lark):
    """Says of a text whether it is in the grammar."""
    matcher = LLMatcher(BYTES, lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()

    def accepts(text):
        own = matcher.deep_copy()
        return own.consume_tokens(list(text.encode())) and own.is_accepting()

    return accepts


class Values:
    """Required properties come in the schema's order, the others anywhere, and extras only where it speaks of them."""

    def __init__(self, schema, draw):
        self.root = schema
        self.draw = draw

    def valid(self, tries):
        drawn = (self.value([self.root], 0) for _ in range(tries))
        return [value for value in drawn if is_valid(self.root, value)]

    def value(self, schemas, depth):
        parts = self.parts(schemas)
        merged = {key: value for part in reversed(parts) for key, value in part.items()}
        if "const" in merged:
            return merged["const"]
        if merged.get("enum"):
            return self.draw.choice(merged["enum"])
        likely = ["object"] if merged.keys() & {"properties", "required"} else ["array"] if "items" in merged else None
        kinds = merged.get("type", likely or ["null", "boolean", "number", "string", "array", "object"])
        match self.draw.choice(kinds) if isinstance(kinds, list) else kinds:
            case "object":
                return self.object(parts, depth) if depth < 8 else {}
            case "array":
                return self.array(parts, merged, depth) if depth < 8 else []
            case "string":
                return self.string(merged)
            case "integer" | "number" as kind:
                return self.number(merged, kind)
            case "boolean":
                return self.draw.random() < 0.5
        return None

    def parts(self, schemas):
        parts = self.reached(schemas)
        for part in parts:  # which grows
            for options in (part[key] for key in ("anyOf", "oneOf") if key in part):
                parts += self.reached([self.draw.choice(options)])
        for part in parts:
            if "if" in part and self.draw.random() < 0.5:
                extra = self.reached([part.get("then", {})])
                parts += [{"properties": own.get("properties", {})} for own in extra]
        return parts

    def reached(self, schemas):
        found = []
        for schema in (schema for schema in schemas if isinstance(schema, dict)):
            found += [schema, *self.reached([self.target(schema.get("$ref")), *schema.get("allOf", [])])]
        return found

    def target(self, reference):
        if reference is None:
            return None
        resource = referencing.Resource.from_contents(self.root, referencing.jsonschema.DRAFT202012)
        return referencing.Registry().resolver_with_root(resource).lookup(reference).contents

    def object(self, parts, depth):
        required = [name for part in parts for name in part.get("required", [])]
        names = list(dict.fromkeys([name for part in parts for name in part.get("properties", {})] + required))
        optional = [name for name in names if name not in required]
        optional = self.draw.sample(optional, self.draw.randint(0, min(len(optional), max(1, 5 - depth))))
        for part in parts:
            optional += [self.matching(own) for own in part.get("patternProperties", {}) if self.draw.random() < 0.5]
            is_open = part.get("additionalProperties", False) is not False or not (names or "patternProperties" in part)
            if is_open and self.draw.random() < 0.5 and (names or not any("patternProperties" in p for p in parts)):
                optional.append(self.string(part.get("propertyNames", {})))
        order = [name for name in names if name in required]
        for name in (name for name in dict.fromkeys(optional) if name not in required):
            order.insert(self.draw.randint(0, len(order)), name)
        return {name: self.value([own for p in parts for own in described(p, name)], depth + 1) for name in order}

    def array(self, parts, merged, depth):
        least = merged.get("minItems", 0)
        count = self.draw.randint(least, max(least, min(merged.get("maxItems", 99), least + 2)))
        return [self.value([item(part, index) for part in parts], depth + 1) for index in range(count)]

    def string(self, merged):
        if "pattern" in merged:
            return self.matching(merged["pattern"])
        if merged.get("format") in FORMATS:
            return self.draw.choice(FORMATS[merged["format"]])
        return self.draw.choice(TEXTS).ljust(merged.get("minLength", 0), "z")[: merged.get("maxLength")]

    def number(self, merged, kind):
        low = merged.get("minimum", -(10**40))
        high = merged.get("maximum", 10**40)
        edges = [merged[key] for key in ("minimum", "maximum", "multipleOf") if key in merged]
        near = [number for number in [*NUMBERS, *edges, *edges] if low <= number <= high]
        number = self.draw.choice(near)
        return int(number) if kind == "integer" or number == int(number) else number

    def matching(self, pattern):
        try:
            return self.spell(re._parser.parse(pattern))
        except re.error:
            return ""

    def spell(self, parsed):
        text = ""
        for operation, argument in parsed:
            match str(operation):
                case "LITERAL":
                    text += chr(argument)
                case "ANY" | "NOT_LITERAL" | "IN":
                    one = re._compiler.compile(re._parser.SubPattern(re._parser.State(), [(operation, argument)]))
                    text += self.draw.choice(one.findall("".join(map(chr, range(32, 127)))) or [""])
                case "BRANCH":
                    text += self.spell(self.draw.choice(argument[1]))
                case "SUBPATTERN":
                    text += self.spell(argument[3])
                case "MAX_REPEAT" | "MIN_REPEAT":
                    least, most, inner = argument
                    text += "".join(self.spell(inner) for _ in range(self.draw.randint(least, min(most, least + 3))))
        return text


def described(part, name):
    own = [schema for pattern, schema in part.get("patternProperties", {}).items() if re.search(pattern, name)]
    own += [part["properties"][name]] if name in part.get("properties", {}) else []
    return own or [part.get("additionalProperties")]


def item(part, index):
    first, rest = part.get("prefixItems", []), part.get("items")
    if isinstance(rest, list):
        first, rest = rest, part.get("additionalItems")
    return first[index] if index < len(first) else rest
