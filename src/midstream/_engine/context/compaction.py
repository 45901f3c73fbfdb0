"""Keeping a conversation inside the model's window."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from midstream._core.events import CompactionEvent
from midstream._core.limits import MAX_RESULT_CHARACTERS
from midstream._core.messages import Message
from midstream._core.model import ModelInfo
from midstream._engine.context.conversation import MessageList, removal_note
from midstream._engine.context.excerpts import shortened, size_of, without_media
from midstream._engine.context.loaded import PAGE_CHARACTERS, carried, read_loaded
from midstream._engine.context.summary import is_summary, kept_notes, notes_in
from midstream._models.prices import known_context_window

# Compacting changes the prefix and so empties the provider's cache. It starts late and cuts deep.
_FULL = 0.8
_TARGET = 0.4
# Below this, one that would free less than a tenth of the window is put off, or each step would have one.
_NEARLY_OVER = 0.9
_RECENT_STEPS = 3
# A few prompts outlast their answers, since they may be standing instructions: the first and the latest.
_PROMPTS_KEPT = 10
_LONG_PROMPTS_KEPT = 3
_LONG_RESULTS_KEPT = 10
_FOUND_KEPT_WHEN_CROWDED = 5
_OLD_RESULT_CHARACTERS = 200
_OLD_WORDS_CHARACTERS = 1_000
# Below this no hosted model is near its window, and the price library is not imported to look it up.
_LOOK_UP_AT_TOKENS = 24_000


class Window:
    """Estimates a request's tokens from its characters, corrected by what the provider last reported."""

    def __init__(
        self, conversation: MessageList, model: ModelInfo, tokens: int | None, reserved: int
    ) -> None:
        self.tokens = tokens or model.context_window
        self.fixed = 0  # characters in every request: the system prompt and the gadgets
        self._conversation = conversation
        self._model = model
        self._reserved = reserved
        self._reported = (0, 0)
        self._looked_up = self._overflowed = self._keeps_words = False

    @property
    def result_limit(self) -> int:
        """Characters that one result may have: about a quarter of the window."""
        return min(MAX_RESULT_CHARACTERS, self.tokens or MAX_RESULT_CHARACTERS)

    def report(self, input_tokens: int) -> None:
        if input_tokens:
            self._reported = (input_tokens, self._characters())

    def estimate(self) -> int:
        tokens, characters = self._reported
        return max(self._characters() // 4, tokens + (self._characters() - characters) // 3)

    async def is_full(self) -> bool:
        """Whether the next request would come near the window."""
        estimate = self.estimate()
        if self.tokens is None and estimate > _LOOK_UP_AT_TOKENS and not self._looked_up:
            self._looked_up = True
            self.tokens = await asyncio.to_thread(known_context_window, self._model)
        return self._overflowed or (self.tokens is not None and estimate > self._room() * _FULL)

    def overflowed(self, *, keep_words: bool = False) -> bool:
        """Take the window to be smaller than the conversation. Gives whether compacting can help."""
        self.tokens = min(self.tokens or self.estimate(), self.estimate())
        self._overflowed, self._keeps_words = True, keep_words
        return self.compaction(summarised=False) is not None

    def compaction(self, *, summarised: bool) -> Compaction | None:
        """A shorter conversation, unless none would fit the window. Nothing is changed yet."""
        room = self._room()
        per_token = self._characters() / max(1, self.estimate())
        goal, full, whole = (int(room * share * per_token) - self.fixed for share in (_TARGET, _FULL, 1))
        work = Compaction(
            self._conversation,
            summarised=summarised,
            keeps_words=self._keeps_words,
            long_result=min(self.result_limit, PAGE_CHARACTERS),
            is_crowded=self.fixed > whole,  # the system prompt and the gadgets take half of the window
        )
        work.shrink(goal, goal if self._overflowed else full, whole if self._keeps_words else full)
        left = sum(map(size_of, work.messages()))
        can_wait = not self._overflowed and self.estimate() < room * _NEARLY_OVER
        least_freed = room * per_token / 10 if can_wait else 0
        return work if left < min(whole, self._conversation.characters - least_freed) else None

    def accept(self, work: Compaction) -> tuple[list[Message], CompactionEvent]:
        """Count on from the shorter conversation, which the caller is about to put in place."""
        before, messages = self.estimate(), work.messages()
        read_loaded(messages)
        characters = self.fixed + sum(map(size_of, messages))
        tokens = int(characters / (self._characters() / max(1, before)))
        self._reported, self._overflowed = (tokens, characters), False
        after = max(characters // 4, tokens)
        return messages, CompactionEvent(work.results_shortened, work.steps_removed, before, after)

    def _room(self) -> int:
        assert self.tokens is not None
        return self.tokens - min(self._reserved, self.tokens // 2)

    def _characters(self) -> int:
        return self.fixed + self._conversation.characters


class Compaction:
    """A copy of the messages, being made shorter. Each keeps its place, and is None once it is removed."""

    def __init__(
        self,
        conversation: MessageList,
        *,
        summarised: bool,
        keeps_words: bool,
        long_result: int,
        is_crowded: bool,
    ) -> None:
        self.characters = conversation.characters
        self.summary: Message | None = None
        self._conversation = conversation
        self._original = conversation.messages
        self._kept: list[Message | None] = list(self._original)
        self._summarised = summarised
        self._keeps_words = keeps_words
        self._long_result = long_result
        self._is_crowded = is_crowded
        self._room_for_notes = 0

    @property
    def steps_removed(self) -> int:
        """The replies that are removed or, where there is none, the prompts."""
        roles = [message.role for message in self._removed() if not message.by_library]
        return roles.count("assistant") or roles.count("user")

    @property
    def results_shortened(self) -> int:
        changed = ((m.results, kept.results) for m, kept in self._pairs() if kept and kept is not m)
        return sum(before != after for results in changed for before, after in zip(*results, strict=True))

    def to_summarise(self) -> Sequence[Message]:
        """All up to the last message that is removed, with any earlier summary."""
        end = self._gap() + 1
        return (
            [*filter(is_summary, self._original[end:]), *self._original[:end]] if self.steps_removed else ()
        )

    def messages(self) -> list[Message]:
        kept = [None if m and self.summary and is_summary(m) else m for m in self._kept]
        if self.steps_removed:
            place = self._gap()
            kept[place : place + 1] = self._note(), self.summary
        elif None in kept:  # only notes, which a later run may need
            kept = [now or before for before, now in self._pairs()]
        return [message for message in kept if message]

    def shrink(self, goal: int, ceiling: int, full: int) -> None:
        """Cut old steps down to `goal` characters.

        Recent steps are touched only while more than `ceiling` are left, and the prompts that outlast their
        answers only while more than `full` are.
        """
        everything = range(len(self._original))
        old, earlier = (range(self._start_of_last(steps)) for steps in (_RECENT_STEPS, 1))
        words = [index for index in everything if self._is_words(index) and not self._is_current(index)]
        self._cut_oversized(words, ceiling, full)
        self._change(without_media, (index for index in earlier if not self._is_current(index)), goal)
        allowance = max(goal, full // 2, 0) // 4  # for each kind of thing that outlasts its step
        if not self._summarised:  # a summary keeps more of a step than its first and last words do
            self._shorten_results(old, _OLD_RESULT_CHARACTERS, goal)
            if self.characters > goal:
                self._room_for_notes = min(allowance, sum(len(note) + 2 for note in notes_in(self._original)))
                goal, ceiling = goal - self._room_for_notes, ceiling - self._room_for_notes
        self._remove_turns(old, goal, full, allowance)
        if self.characters > ceiling:
            self._shorten_results(earlier, _OLD_RESULT_CHARACTERS, goal)
            self._remove_steps(earlier, ceiling)
            self._share_among_results(ceiling, at_least=max(0, ceiling) // 4)
        if self.characters > full:
            self._change(without_media, words, goal)
            longest_first = sorted(words, key=lambda index: -size_of(self._original[index]))
            self._change(partial(shortened, limit=_OLD_WORDS_CHARACTERS), longest_first, goal)
        if self.characters > full:
            self._change(lambda _: None, words[1:], goal)
            self._share_among_results(full, at_least=0)
            self._change(without_media, (index for index in everything if not self._is_words(index)), full)
        self._room_for_notes = min(self._room_for_notes, full - self.characters)

    def _note(self) -> Message:
        """What stands in place of the removed steps, with what must outlast them."""
        note, removed = removal_note(self._conversation.ids.counter), self._removed()
        found = carried(removed, _FOUND_KEPT_WHEN_CROWDED if self._is_crowded else None)
        return replace(note, parts=(*note.parts, *found, *kept_notes(removed, self._room_for_notes)))

    def _remove_turns(self, places: range, goal: int, full: int, allowance: int) -> None:
        """Remove steps, oldest first, and each prompt with the last of its answers, except for a few."""
        spared = self._spare_long_results(places, goal, allowance)
        prompts = {index for index in range(len(self._original)) if self._is_prompt(index)}
        # In a long chat, a summary has the standing instructions.
        most = 1 if self._summarised and len(prompts) > _PROMPTS_KEPT else _PROMPTS_KEPT
        passed: list[int] = []
        for index in places:
            if index in prompts and not self._keeps_words:
                self._thin_out(passed, most, allowance)
                passed += [] if self._is_current(index) else [index]
            if self.characters <= goal:
                break
            if index not in spared:
                self._remove_steps(range(index, index + 1), goal)
        if self.characters > (goal + full) // 2:  # or the next compaction would follow at once
            self._change(lambda _: None, passed[1:-1], goal)

    def _thin_out(self, prompts: list[int], most: int, room: int) -> None:
        """Of prompts that have lost their answers, remove the middle one if they are too many or too long."""
        size = sum(size_of(self._original[index]) for index in prompts[1:])
        if len(prompts) > most or (len(prompts) > _LONG_PROMPTS_KEPT and size > room):
            self._set(prompts.pop(len(prompts) // 2), None)

    def _spare_long_results(self, places: range, goal: int, room: int) -> set[int]:
        """Shorten the latest steps with a long result, and give their places: `ReadResult` needs them."""
        spared: set[int] = set()
        for index in reversed(places):
            step, results = self._kept[index - 1], self._kept[index]
            if step and results and any(len(r.whole or "") > self._long_result for r in results.results):
                size = size_of(step) + size_of(shortened(results, _OLD_RESULT_CHARACTERS))
                if size <= room and len(spared) < _LONG_RESULTS_KEPT:
                    room -= size
                    spared.add(index - 1)
                    self._shorten_results(range(index, index + 1), _OLD_RESULT_CHARACTERS, goal)
        return spared

    def _cut_oversized(self, words: Sequence[int], ceiling: int, full: int) -> None:
        """Deal first with what could never fit, such as a refused prompt, or it would cost all the rest."""
        messages = self._original
        # Before the last removal, prompts lack their replies only because compaction took those.
        since = range(self._conversation.last_removal + 1, len(messages) - 1)
        unanswered = {index for index in words if index in since and self._is_words(index + 1)}
        if sum(size_of(messages[index]) for index in unanswered) <= ceiling:
            unanswered.clear()
        for index, message in enumerate(messages):
            if index in unanswered or (size_of(message) > full and not self._is_current(index)):
                if message.calls:
                    self._remove_steps(range(index, index + 1), 0)
                elif message.role != "gadget":
                    self._set(index, shortened(without_media(message), _OLD_WORDS_CHARACTERS))

    def _shorten_results(self, places: range, limit: int, goal: int) -> None:
        results = (index for index in places if self._original[index].role == "gadget")
        self._change(partial(shortened, limit=limit), results, goal)

    def _share_among_results(self, goal: int, *, at_least: int) -> None:
        sizes = [len(result.text) for message in self._kept if message for result in message.results]
        share = max(at_least, goal - self.characters + sum(sizes)) // max(1, len(sizes))
        self._shorten_results(range(len(self._kept)), max(share, _OLD_RESULT_CHARACTERS), goal)

    def _remove_steps(self, places: range, goal: int) -> None:
        for index in places:
            if self.characters <= goal:
                break
            message = self._original[index]
            if message.role != "gadget" and not self._is_words(index):
                self._set(index, None)
                if message.calls:  # results go wherever their calls went
                    self._set(index + 1, None)

    def _change(self, change: Callable[[Message], Message | None], places: Iterable[int], goal: int) -> None:
        for index in places:
            if self.characters <= goal:
                break
            if (message := self._kept[index]) and (changed := change(message)) != message:
                self._set(index, changed)

    def _set(self, index: int, message: Message | None) -> None:
        before, self._kept[index] = self._kept[index], message
        self.characters += (size_of(message) if message else 0) - (size_of(before) if before else 0)

    def _is_prompt(self, index: int) -> bool:
        return self._is_words(index) and not self._original[index].by_library

    def _is_words(self, index: int) -> bool:
        message = self._original[index]
        return message.role == "user" and (not message.by_library or is_summary(message))

    def _is_current(self, index: int) -> bool:
        return id(self._original[index]) in self._conversation.current

    def _start_of_last(self, steps: int) -> int:
        replies = [index for index, message in enumerate(self._original) if message.role == "assistant"]
        return replies[-steps] if len(replies) >= steps else 0

    def _gap(self) -> int:
        return max((index for index, kept in enumerate(self._kept) if kept is None), default=-1)

    def _removed(self) -> list[Message]:
        return [message for message, kept in self._pairs() if kept is None]

    def _pairs(self) -> Iterable[tuple[Message, Message | None]]:
        return zip(self._original, self._kept, strict=True)
