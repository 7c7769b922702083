"""Parses one command's words, and reports everything that is wrong with them at once.

argparse stops at the first mistake. So it only splits the words among the settings, which are checked afterwards.
"""

import argparse
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from jax_engine.cli.config_file import file_flags
from jax_engine.cli.spelling import ALIASES, Flag, flag_of, json_or_text, read_flag, read_words, setting_of, with_key
from jax_engine.core import checks
from jax_engine.core.config import EngineConfig
from jax_engine.core.settings import Settings, joined, likely_meant
from jax_engine.core.vllm_settings import VLLM_SETTINGS, VllmSetting
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.vllm_settings import VLLM_SERVER_SETTINGS

# A flag that some command of ours or of vLLM's has is no typing slip, even on a command that lacks it.
_REAL_FLAGS = {
    *ALIASES,
    *map(flag_of, (*VLLM_SETTINGS, *VLLM_SERVER_SETTINGS, *EngineConfig.names(), *ServerConfig.names(), "config")),
}
_SECRET_FLAGS = ("--api-key", "--admin-key", "--hf-token", "--kv-transfer-secret")
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_KIND_NAMES: dict[object, str] = {int: "an integer", float: "a number", json.loads: "valid JSON"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.refuse(message, status=2)

    def refuse(self, message: str, status: int) -> NoReturn:
        """Leaves out the usage, which runs to thirty lines and would bury the message."""
        self.exit(status, f"jax-engine: error: {' '.join(message.splitlines())}; see `{self.prog} --help`\n")


class CommandParser(Parser):
    """The parser of one command. The functions of `flags.py` declare its settings."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"jax-engine {command}", description=description, allow_abbrev=False)
        self.declarations: list[type[Settings]] = []
        self.kinds: dict[str, Callable[[str], Any]] = {}  # of the settings that it has, by name
        self.vllm_settings: dict[str, VllmSetting] = {}  # those that it only accepts or refuses
        self.needs_model = False  # It is set if the model may come from a config file, where argparse cannot see it.
        self._unparsed: list[str] = []  # problems with the words themselves
        self._short_forms: dict[str, str] = {}

    def error(self, message: str) -> NoReturn:
        super().error(joined([*self._unparsed, message]))

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """The result has only the settings that were given. `ignored_flags` lists those of vLLM's that do nothing."""
        items = list(self._without_stray_secrets(read_words(words, self._known_flags(), _REAL_FLAGS)))
        models = self._take(items, "--model") if "model" in self.kinds else []
        from_file = self._from_file(items) if "--config" in self._option_string_actions else []
        file_models = self._take(from_file, "--model")
        items = [*from_file, *items]
        plain = [word for item in items for word in ([item] if isinstance(item, str) else self._plain_words(item))]
        arguments, extras = self.parse_known_args([*models[-1:], *plain])
        if self.needs_model and arguments.model is None and file_models:
            arguments.model = file_models[-1]
        values = vars(arguments)
        self._convert(values)
        for flag in items:
            if isinstance(flag, Flag) and flag.keys and flag.value is not None and self._takes_keys(flag.name):
                name = setting_of(flag.name)
                values[name] = with_key(values.get(name), flag.keys, flag.value)
        arguments.ignored_flags = [flag_of(name) for name in values if name in self.vllm_settings]
        refused = self._refused(values)
        if extras and not (self._unparsed or refused):  # Otherwise they may be the values of a refused flag.
            self.error(f"{extras[0]!r} is one argument too many (text with spaces needs quotes)")
        if self.needs_model and arguments.model is None:
            self._unparsed.append("the model is missing; give its name or folder")
        if problems := list(dict.fromkeys([*self._unparsed, *refused])):
            self.refuse(joined(problems), status=2 if self._unparsed else 1)
        return arguments

    def _known_flags(self) -> list[str]:
        return [*self._option_string_actions, *(["--model"] if "model" in self.kinds else [])]

    def _without_stray_secrets(self, items: Iterable[Flag | str]) -> Iterator[Flag | str]:
        """A random key may begin with a dash. It then reads as an unknown flag, which the error would show."""
        open_flag = None  # the last flag, if the words after it are its values
        for item in items:
            if isinstance(item, Flag):
                is_stray = not item.name.startswith("--") and item.name not in self._known_flags()
                if is_stray and open_flag in _SECRET_FLAGS:
                    self._unparsed.append(f"a value of {open_flag} that begins with - must follow an = sign")
                    continue
                open_flag = item.name if item.value is None else None
            yield item

    def _take(self, items: list[Flag | str], name: str) -> list[str]:
        """Removes every use of a flag, and returns their values."""
        taken = [item for item in items if isinstance(item, Flag) and item.name == name]
        items[:] = [item for item in items if item not in taken]
        if any(flag.keys or not flag.value or flag.value.startswith("-") for flag in taken):
            self.error(f"{name} takes one value")
        return [str(flag.value) for flag in taken]

    def _from_file(self, items: list[Flag | str]) -> list[Flag | str]:
        """The flags of the config file that the command line does not replace. A dotted flag replaces only its key."""
        if not (paths := self._take(items, "--config")):
            return []
        if len(paths) > 1:
            self.error("--config may be given only once")
        read = partial(read_flag, known=self._known_flags(), real=_REAL_FLAGS)
        try:
            flags = list(file_flags(paths[0], read, lambda name: self._nargs(name) == "+"))
        except ValueError as error:
            self.error(str(error))
        if any(flag.name == "--config" for flag in flags):
            self.error(f"--config {paths[0]} may not name another config file")
        replaced = {setting_of(item.name) for item in items if isinstance(item, Flag) and not item.keys}
        return [flag for flag in flags if setting_of(flag.name) not in replaced]

    def _nargs(self, name: str) -> object:
        return getattr(self._option_string_actions.get(name), "nargs", None)

    def _takes_keys(self, flag: str) -> bool:
        name = setting_of(flag)
        return self.kinds.get(name) is json.loads or (name in self.vllm_settings and self._nargs(flag) is None)

    def _plain_words(self, flag: Flag) -> list[str]:
        """The flag as argparse takes it. A mistake is noted without the flag's value, which may be a secret."""
        if flag.name not in self._option_string_actions:
            self._unparsed.append(self._unknown(flag))
            return []
        if flag.typed in ALIASES:
            self._short_forms[flag.name] = flag.typed
        if flag.keys:
            if not self._takes_keys(flag.name):
                self._unparsed.append(f"{flag.name} does not take JSON, so it has no dotted keys")
            elif flag.value is None:
                self._unparsed.append(f"{flag.name}.{'.'.join(flag.keys)} needs a value")
            return []
        if flag.value is None or flag.name == "--help":
            return [flag.name]
        if self._nargs(flag.name) != 0:
            return [f"{flag.name}={flag.value}"]
        if (is_on := _TRUTH.get(flag.value.lower())) is None:
            self._unparsed.append(f"{flag.name} is a switch, so it can only be true or false")
            return []
        is_negative = flag.name.startswith("--no-")
        opposite = flag.name.replace("--no-", "--", 1) if is_negative else flag.name.replace("--", "--no-", 1)
        if not is_on and opposite not in self._option_string_actions:
            return []
        return self._plain_words(replace(flag, name=flag.name if is_on else opposite, value=None))

    def _unknown(self, flag: Flag) -> str:
        own = [*self._known_flags(), *(alias for alias, name in ALIASES.items() if name in self._known_flags())]
        by_letters = {name.lstrip("-"): name for name in (*sorted(_REAL_FLAGS), *own)}
        meant = by_letters.get(likely_meant(flag.name.lstrip("-"), by_letters) or "")
        rule = self.vllm_settings.get(setting_of(ALIASES.get(meant or "", meant or "")))
        is_usable = meant in own and (rule is None or rule.harmless is None)
        return f"{flag.typed} is not supported" + (f" (the nearest flag is {meant})" if is_usable else "")

    def _label(self, name: str) -> str:
        flag = flag_of(name)
        if name == "model":
            return "the model"
        return f"{flag} ({self._short_forms[flag]})" if flag in self._short_forms else flag

    def _convert(self, values: dict[str, Any]) -> None:
        """Turns each setting's text into its value. As in vLLM, the text None leaves a setting unset."""
        for name, text in list(values.items()):
            if not isinstance(text, str) or name == "model":
                continue
            if name in self.vllm_settings:
                values[name] = json_or_text(text)
            elif name in self.kinds and text == "None":
                del values[name]
            elif kind := self.kinds.get(name):
                try:
                    values[name] = kind(text)
                except (ValueError, RecursionError):
                    self._unparsed.append(f"{self._label(name)} must be {_KIND_NAMES[kind]}, not {checks.shown(text)}")
                    del values[name]

    def _refused(self, values: dict[str, Any]) -> list[str]:
        """A message for each value that is refused. It also removes vLLM's other settings from `values`."""
        foreign = {name: values.pop(name) for name in list(values) if name in self.vllm_settings}
        problems = [self.vllm_settings[name].problem(self._label(name), value) for name, value in foreign.items()]
        own: Mapping[str, Any] = {name: values[name] for name in self.kinds if values.get(name) is not None}
        for declaration in self.declarations:
            problems += declaration.check_each(own, self._label)[1]
        return [problem for problem in problems if problem]
