"""Runs a chat template in Jinja's sandbox, with limits on its time and on the length of its output.

The template's syntax tree is rewritten so that its literals are `Authored` strings. The output then records which of
its characters the template wrote.
"""

import json
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import filters, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from jax_engine.core.checks import InvalidRequestError, PromptTooLongError
from jax_engine.core.pacing import pause
from jax_engine.text.authored import Authored, apply_tracked, by_template, concatenate, safe

# A template's CPU time may grow with the square of the number of messages. A longer context holds more messages, so it
# is given more time.
_MIN_RENDER_SECONDS = 2
_CONTEXT_TOKENS_PER_SECOND = 8192
_ITERATIONS_BETWEEN_CHECKS = 64
_CLOCK = "loop clock"  # a variable that no template can name


class TemplateRefusedError(InvalidRequestError):
    """The template raised an exception, on purpose or because it did not expect its input."""


class TextLimit(NamedTuple):
    """The most characters that a prompt may have, and the context length from which that limit was derived."""

    characters: int
    max_model_len: int

    @property
    def render_seconds(self) -> int:
        return max(self.max_model_len // _CONTEXT_TOKENS_PER_SECOND, _MIN_RENDER_SECONDS)

    def refusal(self, field: str) -> InvalidRequestError:
        return PromptTooLongError(
            field,
            f"This model's maximum context length is {self.max_model_len} tokens, for which a prompt may have "
            f"at most {self.characters} characters; shorten {field}",
            self.max_model_len,
        )


class _LoopClock:
    """Stops a template that has used up its CPU time. Every iteration of the template's loops calls `tick`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.thread_time() + seconds
        self._iterations = 0

    def tick(self) -> None:
        self._iterations += 1
        if self._iterations % _ITERATIONS_BETWEEN_CHECKS:
            return
        pause()
        if time.thread_time() > self._deadline:
            raise InvalidRequestError(
                "messages",
                f"messages take the chat template more than {self._seconds} s to render; send fewer of them",
            )


class _GenerationTag(Extension):
    """Templates mark the assistant's text with {% generation %} for training. Here the tag does nothing."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _filtered(value: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


class _Instrumenter(NodeTransformer):
    """Rewrites a template so that its literals are `Authored` and its loops tick the clock.

    It also reroutes the operations in which Jinja would turn an `Authored` into a plain string.
    """

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return _filtered(node, "_literal") if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        return _filtered(nodes.Const(node.data, lineno=node.lineno), "_literal")

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Expr:
        """A key is never written out, so it stays a plain string, which is faster."""
        node.node = self.visit(node.node)
        if not isinstance(node.arg, nodes.Const):
            node.arg = self.visit(node.arg)
        return node

    def visit_Operand(self, node: nodes.Operand) -> nodes.Node:
        """Nor is the right side of a comparison."""
        return node if isinstance(node.expr, nodes.Const) else self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        return _filtered(nodes.List([self.visit(part) for part in node.nodes], lineno=node.lineno), "join")

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Expr:
        self.generic_visit(node)
        if node.attr == "replace":
            node.node = _filtered(node.node, "_tracked")
        return _filtered(node.node, "_format_method") if node.attr == "format" else node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Expr:
        self.generic_visit(node)
        if node.name == "replace" and node.node:
            node.node = _filtered(node.node, "_tracked")
        return node

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        clock = _filtered(nodes.Const(_CLOCK, lineno=node.lineno), "_tick")
        node.body.insert(0, nodes.ExprStmt(clock, lineno=node.lineno))
        return node


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, changed to keep the template text when it joins the output of a block or a macro."""

    concat = staticmethod(concatenate)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what the models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@jinja2.pass_eval_context
def _join(context: nodes.EvalContext, value: Iterable[object], d: str = "", attribute: Any = None) -> str:
    return filters.sync_do_join(context, value, d or Authored(), attribute)


@jinja2.pass_environment
def _format_method(environment: jinja2.Environment, value: object) -> Any:
    """Looks up `value.format`. The sandbox substitutes its own `str.format`, which would ignore an override."""
    if not isinstance(value, Authored):
        return environment.getattr(value, "format")

    def format(text: str, /, *arguments: object, **keywords: object) -> Any:
        return environment.getattr(text, "format")(*arguments, **keywords)

    return partial(apply_tracked, format, value)


def _indent(text: str, *arguments: Any, **keywords: Any) -> str:
    """Jinja's `indent` filter. It passes the lines one by one, since template text hides the caller's line breaks."""
    return apply_tracked(
        lambda *lines: filters.do_indent("\n".join(lines), *arguments, **keywords), *(text + "\n").splitlines()
    )


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    literal = lru_cache(maxsize=None)(by_template)
    environment.filters.update(
        # `pass_context` stops Jinja from folding the result into a constant, which would be a plain string again.
        _literal=jinja2.pass_context(lambda _, text: literal(text)),
        _tick=jinja2.pass_context(lambda context, name: context.parent[name].tick()),
        # `replace` may put one of the template's literals into the caller's string, which must then be tracked too.
        _tracked=lambda value: Authored(value) if type(value) is str else value,
        _format_method=_format_method,
        indent=_indent,
        join=_join,
        safe=safe,
        title=partial(apply_tracked, filters.do_title),
        tojson=_to_json,
    )
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    tree = _Instrumenter().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def _message_at_fault(error: Exception, messages: Sequence[object]) -> str:
    """Names the message that the template was reading when it failed, which is the last that it put in a variable."""
    indices = {id(message): index for index, message in enumerate(messages)}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == "<template>"]
    found = [indices[id(value)] for frame in frames for value in frame.f_locals.values() if id(value) in indices]
    return f"messages[{found[-1]}]" if found else "these messages"


def run_template(
    source: str, variables: Mapping[str, Any], limit: TextLimit | None = None, messages: Sequence[object] = ()
) -> Authored:
    """Renders a template. `limit` bounds the time and the output, since a template can repeat its input endlessly.

    `messages` are the caller's, in the caller's order, so that an error can name one of them.
    """
    clock = _LoopClock(limit.render_seconds if limit else float("inf"))
    parts = []
    length = 0
    try:
        template = compile_template(source)
        # `Template.generate` would also rewrite a failure's traceback, which takes long after a runaway recursion.
        for part in template.root_render_func(template.new_context({**variables, _CLOCK: clock})):
            parts.append(part)
            length += len(part)
            if limit and length > limit.characters:
                raise limit.refusal("messages")
    except InvalidRequestError:
        raise
    except jinja2.TemplateSyntaxError as error:
        message = f"chat_template has a fault in line {error.lineno}: {error.message}"
        raise InvalidRequestError("chat_template", message) from error
    except Exception as error:  # A template is a program, and may raise anything.
        message = f"the chat template refused {_message_at_fault(error, messages)}: {error}"
        raise TemplateRefusedError("messages", message) from error
    return concatenate(parts)
