"""A JSON Schema of policy files as people write them, for editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from mendrun.policy import fields, units
from mendrun.policy.layers import SPARE_KEY
from mendrun.policy.merge import SECTIONS
from mendrun.policy.schema import Policy

Schema = dict[str, Any]

DURATION = {"type": "string", "pattern": f"^(?:{units.DURATION_PART})+$", "examples": ["30m"]}
SIZE = {"type": "string", "pattern": f"^{units.NUMBER} *([KMGTkmgt][Ii]?)?[Bb]$"}
# What each validator takes in, where that is not what it gives out.
WRITTEN_AS: dict[object, Schema] = {
    units.seconds: DURATION,
    units.size_in_bytes: SIZE,
    fields.timeout: {"anyOf": [{"const": "auto"}, DURATION]},
    fields.step_count: {
        "anyOf": [
            {"const": "auto"},
            {"type": "integer", "minimum": 1, "maximum": fields.MOST_SKIPPED},
        ]
    },
    fields.version: {"const": fields.VERSION},
}


def json_schema() -> Schema:
    schema = Policy.model_json_schema(schema_generator=_AsWritten)
    properties = schema["properties"]
    for name in SECTIONS:
        properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
    return {
        "$schema": _AsWritten.schema_dialect,
        **schema,
        "title": "mendrun policy",
        "type": ["object", "null"],
        "patternProperties": {SPARE_KEY: {}},
    }


class _AsWritten(GenerateJsonSchema):
    """Describes each field as a file writes it, not as it is held once read."""

    def field_is_required(self, field: Any, total: bool) -> bool:
        """Any file may leave any key to an earlier layer."""
        return False

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Schema:
        """A key that is left out takes the earlier layer's value, not the model's default."""
        return self.generate_inner(schema["schema"])

    def str_schema(self, schema: Any) -> Schema:
        """An editor takes `2` and `true` for a number and a boolean; mendrun keeps their text."""
        return {"type": ["string", "number", "boolean"]}

    def bool_schema(self, schema: Any) -> Schema:
        return {"anyOf": [{"type": "boolean"}, {"enum": ["yes", "no", "on", "off"]}]}

    def function_plain_schema(self, schema: Any) -> Schema:
        return dict(WRITTEN_AS[schema["function"]["function"]])

    def function_before_schema(self, schema: Any) -> Schema:
        validator = schema["function"]["function"]
        if validator in WRITTEN_AS:
            return dict(WRITTEN_AS[validator])
        inner = super().function_before_schema(schema)
        if validator is fields.not_blank:
            return {**inner, "not": {"enum": [None, "", []]}}
        if validator is fields.as_list:
            return {"anyOf": [inner["items"], inner]}
        if validator is fields.as_words:
            return {"anyOf": [{"type": "string"}, inner]}
        return inner
