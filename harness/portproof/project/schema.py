"""The JSON Schema of port.toml, by which an editor completes and checks it. It has the plain spelling of each key."""

from __future__ import annotations

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from portproof.project.settings import Settings

FILE = "port.schema.json"


class _ForToml(GenerateJsonSchema):
    """TOML has no null, and the editors' validators read draft 7, where a tuple is a list of `items`."""

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        made = super().default_schema(schema)
        return {key: value for key, value in made.items() if key != "default" or isinstance(value, str | int | float)}

    def tuple_schema(self, schema: Any) -> dict[str, Any]:
        return {key.replace("prefixItems", "items"): value for key, value in super().tuple_schema(schema).items()}

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return super().model_schema(schema) | {"additionalProperties": False}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_text() -> str:
    schema = Settings.model_json_schema(schema_generator=_ForToml)
    about = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "port.toml"}
    return json.dumps(schema | about, indent=2) + "\n"
