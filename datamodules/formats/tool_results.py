"""Matches tools' results to the calls of the turn before them, since templates print results by their position."""

from itertools import groupby
from operator import attrgetter

from datamodules.core.errors import BadRow
from datamodules.formats.message_types import Message, ToolCall


def in_call_order(messages: list[Message], field: str = "messages") -> list[Message]:
    """Returns the conversation with each run of results in the order of its calls. Ids may recur in later turns."""
    if "tool" not in [message.role for message in messages]:
        return messages
    ordered: list[Message] = []
    calls: list[ToolCall] = []
    for role, run in groupby(messages, attrgetter("role")):
        turns = list(run)
        if role == "tool" and calls and [turn.call_id for turn in turns] != [call.id or "" for call in calls]:
            turns = _sorted(turns, calls, ordered, field)
        if role in ("assistant", "tool"):  # A user may speak between the calls and their results.
            calls = [call for turn in turns for call in turn.calls]
        ordered += turns
    return ordered


def _sorted(results: list[Message], calls: list[ToolCall], earlier: list[Message], field: str) -> list[Message]:
    """Sorts results into the order of their calls, matching by id, then by the tool's name, then by position."""
    places: dict[int, int] = {}
    by_id: dict[str, list[int]] = {}
    for place, call in enumerate(calls):
        if call.id:
            by_id.setdefault(str(call.id), []).append(place)
    for number, result in enumerate(results):
        if same := by_id.get(str(result.call_id)):
            places[number] = same.pop(0) if len(same) > 1 else same[0]
        elif (
            result.call_id
            and by_id
            and (len(calls) > 1 or any(c.id == result.call_id for t in earlier for c in t.calls))
        ):
            raise BadRow(
                field,
                f"a tool's result has the id {result.call_id!r:.60}, and no call in the turn before it has that id. "
                "Put each result after its call, with that call's id.",
            )
    unanswered = sorted(set(range(len(calls))) - set(places.values()))
    for by_name in (True, False):
        for number, result in enumerate(results):
            fitting = (place for place in unanswered if not by_name or calls[place].name == result.name)
            if number not in places and (place := next(fitting, -1)) >= 0:
                places[number] = place
                unanswered.remove(place)
    if unanswered and unanswered[0] < max(places.values()):
        raise BadRow(
            field,
            f"the call of {calls[unanswered[0]].name!r:.60} has no result, and a later call of its turn has one, "
            "which would be shown in its place. Give each call a result, or remove that call.",
        )
    return [results[number] for number in sorted(range(len(results)), key=lambda at: places.get(at, len(calls)))]
