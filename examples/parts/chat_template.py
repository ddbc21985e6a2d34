"""Rendering a model's chat template, with the variables, filters and tags that transformers offers it."""

import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from parts.program import on_failure


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, and models were not trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def render(template: str, prompt: str, special_tokens: Mapping[str, object]) -> str:
    """A conversation of one user's message, up to where the assistant's answer begins."""
    # A template is code from the model's author.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    with on_failure("the model's chat template failed"):
        return environment.from_string(template).render(
            special_tokens,
            messages=[{"role": "user", "content": prompt}],
            tools=None,
            documents=None,
            add_generation_prompt=True,
            raise_exception=_refuse,
            strftime_now=lambda format: datetime.datetime.now().strftime(format),
        )
