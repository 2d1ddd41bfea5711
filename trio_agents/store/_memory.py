"""Three tools with which a model keeps notes from one conversation to the next.

Each note's words go in a table of their own. The databases' own text searches would each find
different things, and SQLite's knows the letter case of few alphabets.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import sqlalchemy as sa

from trio_agents._run.context import Context
from trio_agents._stages.tool import Tool, tool
from trio_agents._values.callbacks import call, check_callable
from trio_agents._values.errors import CompositionError, ToolError
from trio_agents.store._database import Database
from trio_agents.store._lease import current_key, erased
from trio_agents.store._quota import keys_gone, lock_owners, owner_for
from trio_agents.store._sql import for_each
from trio_agents.store._tables import MEMORIES, WORDS, id_of, notes_of, to_bytes, to_text

Namespace: TypeAlias = str | Callable[[], str | Awaitable[str]]

MAX_CHARACTERS = 10_000
MAX_RESULTS = 10
MAX_QUERY_WORDS = 500
_MAX_WORD = 64  # longer words count as the same if they start the same

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so each character
# counts as one. So does each emoji.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2600-\u27bf\u3040-\u30ff\u3400-\u9fff"
    "\U0001f300-\U0001faff\U00020000-\U0003ffff"
)
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")

# The id comes from the text, so a call that is repeated after a crash adds nothing.
_ADD_NOTE = """INSERT INTO $memories (namespace, id, text, saved) VALUES (:within, :id, :text, NOW)
    ON CONFLICT (namespace, id) DO UPDATE SET saved = excluded.saved"""
_ADD_WORD = """INSERT INTO $words (namespace, word, memory) VALUES (:within, :word, :id)
    ON CONFLICT DO NOTHING"""
_NEWEST = f"""SELECT id, text FROM $memories WHERE namespace = :within
    ORDER BY saved DESC LIMIT {MAX_RESULTS}"""
# A word counts for more, the fewer notes have it.
_BEST = f"""WITH hits AS (SELECT memory, 1.0 / count(*) OVER (PARTITION BY word) AS rarity
        FROM $words WHERE namespace = :within AND word IN :words),
    scores AS (SELECT memory, sum(rarity) AS score, count(*) AS words FROM hits GROUP BY memory)
    SELECT id, text, words FROM $memories JOIN scores ON memory = id WHERE namespace = :within
    ORDER BY score DESC, saved DESC LIMIT {MAX_RESULTS}"""


def memory_tools(database: Database, namespace: Namespace | None) -> list[Tool]:
    if not isinstance(namespace, str | None):
        check_callable("A namespace, unless it is a string,", namespace, takes=[])

    async def namespace_id() -> bytes:
        if namespace is None:
            owner = owner_for("store.memory() with no namespace", Context.current())
            return notes_of(owner)
        name = namespace if isinstance(namespace, str) else await call(namespace)
        if not isinstance(name, str):  # None, for one, would be shared by all who are signed out
            raise CompositionError(f"The namespace's function gave {name!r:.80}, not a string.")
        return id_of(name)

    async def remember(text: str) -> str:
        """Save a note that you can recall in later conversations.

        Args:
            text: One fact, complete in itself, with the words that you would search for.
        """
        if not text.strip() or len(text) > MAX_CHARACTERS:
            raise ToolError(f"A note must have 1 to {MAX_CHARACTERS} characters.")
        within = await namespace_id()
        key, id = current_key(database), id_of(text).hex()[:12]

        def work(connection: sa.Connection) -> None:
            lock_owners(connection, [within])
            if key is not None and keys_gone(connection, {key}):
                raise erased()
            note = {"within": within, "id": id}
            database.ask(connection, _ADD_NOTE, text=to_bytes(text), **note)
            for_each(connection, _ADD_WORD, [{**note, "word": word} for word in _words(text)])

        await database.transact(work)
        return f"Remembered, with the id {id}."

    async def recall(query: str) -> str:
        """Search your notes for words. It gives the best matches, each after its id.

        Args:
            query: A few whole words, in any order. Leave it empty for the latest notes.
        """
        within = await namespace_id()
        if query.strip():
            words = _words(query[:MAX_CHARACTERS])[:MAX_QUERY_WORDS]
            best = await database.query(_BEST, within=within, words=words) if words else []
            found = [note for note in best if note.words == len(words)] or best
        else:
            found = await database.query(_NEWEST, within=within)
        return (
            "\n".join(f"[{note.id}] {to_text(note.text)}" for note in found) or "No note matches."
        )

    async def forget(id: str) -> str:
        """Delete a note that is wrong or no longer wanted.

        Args:
            id: The note's id, as remember or recall gave it.
        """
        within = await namespace_id()
        id = id.strip("[] ").lower()
        is_an_id = re.fullmatch("[0-9a-f]+", id) is not None  # a text column takes no NUL

        def work(connection: sa.Connection) -> bool:
            deleted = connection.execute(MEMORIES.delete().filter_by(namespace=within, id=id))
            connection.execute(WORDS.delete().filter_by(namespace=within, memory=id))
            return deleted.rowcount > 0

        if is_an_id and await database.transact(work):
            return "Forgotten."
        raise ToolError("There is no note with that id. Use recall to find the id.")

    return [tool(remember), tool(recall), tool(forget)]


def _words(text: str) -> list[bytes]:
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    # Accents go, and so do the vowel marks at which a word would otherwise be split.
    plain = "".join([c for c in folded if not unicodedata.category(c).startswith("M")])
    plain = unicodedata.normalize("NFC", plain.replace("\N{LATIN SMALL LETTER DOTLESS I}", "i"))
    return list(dict.fromkeys([to_bytes(word[:_MAX_WORD]) for word in _WORD.findall(plain)]))
