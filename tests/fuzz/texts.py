"""Text that people and models write: skills, answers as they arrive, settings and patterns."""

import json
import random
import re
import tempfile
import warnings
from pathlib import Path

from tests.fuzz.oracle import as_lines, as_text, check_error, cut
from trio_agents import CompositionError, Skill
from trio_agents._agent.output import WRAPPER, PartialReader
from trio_agents._convert.bounds import schema_pattern
from trio_agents._secrets import blank, secrets_in
from trio_agents.middleware._guard import _Sentences
from trio_agents.models._shared.think_tags import ThinkTags

SKILLS = [
    b"---\nname: pdf\ndescription: Use when: asked about #12\n---\nRead it.\n",
    b"\xef\xbb\xbf---\r\nName: 'a'\r\ndescription: >-\r\n  Two\r\n  lines\r\n---\r\nDo.",
    b'---\ndescription: "A \\u00e9"\na: [a, {b: c}]\nb:\n  - &x 1\n  - *x\n  - !!str y\n---\n.',
]
POLICIES = [b"policy:\n  allow_implicit_invocation: false\n", b"a: &x [{b: !!str c}]\npolicy: *x"]
ANSWER = {"a": [1, -2.5e3, None, True], "b": {"c": 'é😀"\\'}}
THOUGHTS = [
    b" <think>Hmm, a < b.</think>\n Paris",
    b"Hmm.</think>Paris",
    b"Write <think> or </think>",
]
SENTENCES = ["One. Two!\nIs 3.5 more? \u3002End".encode()]
SETTINGS = [
    b"DATABASE_URL=postgres://ann:made%20up-password@db/shop?api_key=made-up-key",
    b"Authorization=Bearer made-up-token",
    b'config={"clientSecret": "made-up\\nsecret", "sort_key": "name"}',
]
PATTERNS = [rb"^\p{L}+$", rb"[\w-.]\_\\\-(?<a>x){1,2}", rb"(?P<a>x)\Z"]


def read_skill(data, policy=b""):
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "skill")
        folder.mkdir()
        (folder / "SKILL.md").write_bytes(data)
        if policy:
            (folder / "agents").mkdir()
            (folder / "agents/openai.yaml").write_bytes(policy)
        try:
            found = Skill.from_path(folder)
        except CompositionError as error:
            check_error(error)
            return None
    return found.name, found.description, found.instructions


def skill(data):
    """It is a skill or a typed error, and the same whichever way its lines end."""
    found = read_skill(data)
    if found is not None:
        "".join(found).encode()  # so it can be sent
    if b"\r" not in data and b"\0" not in data and found is not None:
        assert read_skill(data.replace(b"\n", b"\r\n")) == found


def partial(data):
    """Whatever is shown is JSON data."""
    for is_wrapped in (False, True):
        reader = PartialReader(is_wrapped=is_wrapped)
        for piece in cut(data.decode(errors="replace"), random.Random(data)):
            as_text(reader.feed(piece))
        as_text(reader.flush())


def answers():
    yield from (as_lines([ANSWER]), as_lines([{WRAPPER: [ANSWER]}]))
    yield f"Here:\n```json\n{json.dumps(ANSWER)}\n```".encode()


def think(data):
    """The reasoning and the answer are the same wherever the text is cut."""

    def parted(pieces, may_be_open):
        tags = ThinkTags(may_be_open=may_be_open)
        thoughts, answers = zip(*map(tags.feed, pieces), tags.finish(), strict=True)
        return "".join(thoughts), "".join(answers), tags.skipped, tags.lacks_answer

    text = data.decode(errors="replace")
    for may_be_open in (False, True):
        whole = _, answer, skipped, _ = parted([text], may_be_open)
        assert text[skipped:] == answer
        assert parted(cut(text, random.Random(data)), may_be_open) == whole


def sentences(data):
    """A guard sees all of a text, and in the same pieces however it arrives."""

    def split(pieces):
        splitter = _Sentences(is_whole=False)
        return [*[each for piece in pieces for each in splitter.feed(piece)], splitter.rest()]

    text = data.decode(errors="replace")
    assert "".join(split([text])) == text
    assert split(cut(text, random.Random(data))) == split([text])


def secrets(data):
    """An input is ``name=value``. No secret is blank, or blanking it would blot out everything."""
    name, _, value = data.decode(errors="surrogateescape").partition("=")
    found = secrets_in({name: value})
    assert all(found)
    assert (blank(value, found, cut="...") == value) or found


def pattern(data):
    """It is a search, or a `re.error`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python's, about what a later Python may read otherwise
        try:
            search = schema_pattern(data[:100].decode(errors="replace"))
        except re.error:
            return
    search("Zoë")


TARGETS = {
    "skill": (skill, lambda: SKILLS),
    "skill-policy": (lambda data: read_skill(SKILLS[0], data), lambda: POLICIES),
    "partial": (partial, answers),
    "think": (think, lambda: THOUGHTS),
    "sentences": (sentences, lambda: SENTENCES),
    "secrets": (secrets, lambda: SETTINGS),
    "pattern": (pattern, lambda: PATTERNS),
}
