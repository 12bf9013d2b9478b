"""YAML. PyYAML finds the syntax, and values are built here, so that no version of it changes what a file means."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping

import yaml

from ipu_optim.config.document import MAX_DEPTH, MAX_VALUES, Document, Place, Table, too_deep, too_many
from ipu_optim.schema import FLAGS, NUMBER, brief, number_in

_STANDARD = "tag:yaml.org,2002:"
_COLLECTION_TAGS = ("seq", "map", "python/tuple", "python/list", "python/dict")
_TEXT_TAGS = ("str", "timestamp", "python/str", "python/unicode")
_PLAIN_TAGS = ("int", "float", "bool", "null", "python/int", "python/float", "python/bool", "python/none")
_WORDS = {
    **FLAGS,
    **dict.fromkeys(["", "~", "null"]),
    **{word: float(word.replace(".", "")) for word in (".inf", "+.inf", "-.inf", ".nan")},
}


def parse(text: str, source: str, *, quotes_the_line: bool = True) -> Any:
    try:
        documents = list(_Builder(text, source).documents())
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        line = min(error.problem_mark.line, len(lines) - 1) if error.problem_mark else 0
        if "nesting depth" in str(error.problem):  # Newer parsers look ahead, and meet a limit of their own first.
            too_deep(Place(source, line + 1))
        start = error.context_mark.line if error.context_mark else line
        context = f" ({error.context} from line {start + 1})" if start < line else ""
        found = f", at {brief(lines[line].strip())}" if quotes_the_line and lines[line].strip() else ""
        fix = "Indent with spaces, not tabs." if re.match(r" *\t", lines[line]) else "Check indentation and quotes."
        Place(source, line + 1).fail(f"this is not valid YAML: {error.problem}{context}{found}. {fix}")
    except (yaml.YAMLError, UnicodeError) as error:
        Place(source).fail(f"this is not valid YAML: {str(error).splitlines()[0]}.")
    if len(documents) > 1:
        documents[1][0].fail("a second YAML document starts here. Keep one, or remove the '---' between them.")
    return documents[0][1] if documents else None


def dump(config: Mapping[str, Any]) -> str:
    """Return YAML that `parse` and PyYAML both read back as `config`."""
    return yaml.dump(dict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


class _Dumper(yaml.SafeDumper):
    def represent_list(self, data: Any) -> yaml.SequenceNode:
        flat = not any(isinstance(item, (dict, list)) for item in data)
        return self.represent_sequence(f"{_STANDARD}seq", data, flow_style=flat)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        quoted = NUMBER.match(data) or data.lower() in _WORDS
        return self.represent_scalar(f"{_STANDARD}str", data, style="'" if quoted else None)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


class _Builder:
    """Builds values from the parser's events. An alias shares its anchor's value, so nothing is expanded here."""

    def __init__(self, text: str, source: str) -> None:
        self._events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._source = source
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0

    def documents(self) -> Iterator[tuple[Place, Any]]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if value is not None:
                    yield self._place(event), value

    def _place(self, event: Any) -> Place:
        return Place(self._source, event.start_mark.line + 1)

    def _value(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            too_deep(self._place(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._place(event).fail(f"*{event.anchor} has no anchor. Define &{event.anchor} in full before it.")
            value, size = self._anchors[event.anchor]
            self._spend(size, event)
            return value
        before = self._count
        self._spend(1, event)
        if isinstance(event, yaml.ScalarEvent):
            self._spend(len(event.value) // 100, event)  # Or aliases of one long text could fill a disk.
            value = self._scalar(event)
        else:
            self._tag(event, _COLLECTION_TAGS)
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            value = self._mapping(depth) if is_mapping else [self._value(item, depth + 1) for item in self._items()]
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _spend(self, values: int, event: Any) -> None:
        self._count += values
        if self._count > MAX_VALUES:
            too_many(self._place(event))

    def _items(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield event

    def _tag(self, event: Any, allowed: tuple[str, ...]) -> str | None:
        tag = None if event.tag in (None, "!") else event.tag.replace(_STANDARD, "", 1)
        if tag is not None and tag not in allowed:
            written = event.tag.replace(_STANDARD, "!!")
            self._place(event).fail(f"the tag {written} is not read, since a config is data only. Write a plain value.")
        return tag

    def _scalar(self, event: Any) -> Any:
        tag, text = self._tag(event, (*_TEXT_TAGS, *_PLAIN_TAGS)), event.value
        if tag in _TEXT_TAGS or (event.style and not tag):
            return text
        if re.fullmatch(r"0x[0-9a-fA-F]{1,32}", text):
            return int(text, 16)
        number = number_in(text)
        return _WORDS.get(text.lower(), text) if number is None else number

    def _mapping(self, depth: int) -> Table:
        own, result = Table(), Table()
        for event in self._items():
            place, key = self._place(event), self._value(event, depth + 1)
            if isinstance(key, (dict, list)):
                place.fail(f"{brief(key)} cannot be a key. Use a name, or quote it.")
            if isinstance(event, yaml.ScalarEvent) and type(key) is not int:
                key = event.value  # The key `on` is a name, not a flag.
            value = self._value(next(self._events), depth + 1)
            if key != "<<":
                own.add(key, value, place)
                continue
            # A later merge key wins, as in PyYAML 5. Within one key's list, the earlier mapping does.
            for merged in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(merged, Table):
                    place.fail(f"'<<' merges mappings, and this is {brief(merged)}. Point it at a mapping's anchor.")
                result.update(merged)
                result.lines.update(merged.lines)
        result.update(own)
        result.lines.update(own.lines)
        return result


def parse_value(text: str, source: str) -> Any:
    """Read one value as the command line gives it. `source` shows it already, with any secret masked."""
    return Document.of(parse(text, source, quotes_the_line=False), source).data
