"""Lists the column names and keys under which data sets store each field, and defines `Shape`, a row format.

Order matters: readers use the first name in a tuple that a row has, and the first `Shape` that fits the row.
"""

import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from datamodules.sources.cell_values import BOOLEANS, column_key
from datamodules.sources.row import Row

_LOCATION_SUFFIXES = ("url", "urls", "uri", "link", "path", "paths", "file")
_MEDIA_COLUMN = re.compile(
    r"(image|img|picture|photo|audio|video)s?_?(file_?)?(url|uri|link|path|file|name|src|base64|b64|bytes|\d+)s?|imgs|(picture|photo)s?"
)


class Spellings:
    """The column names that Packlight's tasks read, as a tuple for each field. The first name is the usual one."""

    # A prompt, and what else belongs to it.
    CONVERSATION = ("messages", "conversations")
    OTHER_CONVERSATION = ("conversation", "contents", "dialog", "chat")
    """`OTHER_CONVERSATION` and `OTHER_PROMPT` are read only if the row has no prompt under a more usual name."""
    PROMPT = ("prompt", "conversations", "messages", "input")
    OTHER_PROMPT = ("query", *OTHER_CONVERSATION)
    PASSAGES = ("input", "context")
    SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
    TOOLS = ("tools", "functions", "toolconfig", "tool_config")
    MEDIA = (
        *("images", "image", "audios", "audio", "videos", "video", "img", "img_url", "img_path", "image_base64"),
        "rejected_images",
        *(
            f"{kind}{joint}{place}"
            for kind in ("image", "audio", "video")
            for joint in ("_", "")
            for place in _LOCATION_SUFFIXES
        ),
    )
    CONTEXT = (*PASSAGES, "history", *SYSTEM, *TOOLS, "chat_template_kwargs", *MEDIA)

    # Replies and their labels.
    COMPLETION = ("completion", "output", "response")
    CHOSEN = (
        "chosen",
        "preferred_output",
        "chosen_response",
        "response_chosen",
        "chosen_messages",
        "messages_chosen",
        "text_chosen",
    )
    REJECTED = (
        "rejected",
        "non_preferred_output",
        "rejected_response",
        "response_rejected",
        "rejected_messages",
        "messages_rejected",
        "text_rejected",
    )
    THUMB = ("label", "kto_tag")
    OTHER_THUMB = ("thumb", "thumbs", "thumbs_up", "is_good", "desirable", "is_correct", "correct", "feedback")
    LISTS = ("completions", "responses", "answers")
    LIST_SCORES = ("scores", "rewards", "ranks")
    SCORE = ("score", "reward", "overall_score", "rank", "reward_score")
    SCORES = (*LIST_SCORES, *SCORE)
    WINNER_SHARES = ("winner_model_a", "winner_model_b", "winner_tie")
    BATTLE = ("response_a", "response_b", "conversation_a", "conversation_b", "winner", *WINNER_SHARES)
    SIGNED_PREFERENCE = ("overall_preference", "preference_strength")
    """A preference below 0 means that the first of two numbered responses is better."""

    # What a sampler or a teacher has recorded.
    PROMPT_IDS = ("prompt_ids", "prompt_token_ids")
    SAMPLED_IDS = (
        *("completion_ids", "completion_token_ids", "response_ids", "response_token_ids"),
        *("output_ids", "output_token_ids", "token_ids"),
    )
    SAMPLED_LOGPROBS = (
        "completion_logprobs",
        "token_logprobs",
        "response_logprobs",
        "rollout_log_probs",
        "old_log_probs",
    )
    SAMPLED_MASK = ("completion_mask", "response_mask", "loss_mask")
    STOP = ("stop_reason", "matched_stop", "stop_sequence", "stopping_word")
    """The stop string or the stop token's id. If no other column has a finish reason, `stop_reason` may hold one."""
    SAMPLED = (*PROMPT_IDS, *SAMPLED_IDS, *SAMPLED_LOGPROBS, *SAMPLED_MASK, "prompt_mask", "temperature", *STOP[1:])
    FINISH_REASON = (
        *("finish_reason", "finish_reasons", "finishreason", "done_reason", "stop_type"),
        *("stop_reason", "stopreason"),
    )
    UNFINISHED = ("unfinished", "is_unfinished", *FINISH_REASON, "is_truncated", "truncated")
    TEACHER = ("teacher_ids", "teacher_logprobs")

    # Maths, steps and token ids.
    QUESTION = ("question", "problem")
    STEP_PROBLEM = ("prompt", *QUESTION)
    STEP_TEXT = ("input", "process")
    STEPS = ("completions", "steps")
    FIRST_ERROR = (
        "first_error",
        "first_wrong_step",
        "error_step",
        "mistake_index",
        "first_error_step",
        "first_error_index",
    )
    STEP_LABELS = ("labels", "value", "label", *FIRST_ERROR)
    TOKEN_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")

    # How much a row counts. Every task reads these.
    WEIGHT = (
        "weight",
        "sample_weight",
        "loss_weight",
        "example_weight",
        "row_weight",
        "importance_weight",
        "loss_scale",
        "weights",
        "sampleweight",
        "lossweight",
    )
    TRAINED = ("train", "trainable", "do_train", "use_for_training")

    BOOLEANS = BOOLEANS
    """What each usual word for yes or no means."""

    PROMPT_FIELDS = tuple(dict.fromkeys((*PROMPT, "instruction", *OTHER_PROMPT, *CONTEXT)))
    """The names that a task must list in its `fields` if it reads its prompt with one of Packlight's readers."""


_SYNONYMS = (
    *(Spellings.COMPLETION, Spellings.CHOSEN, Spellings.REJECTED, Spellings.THUMB, Spellings.STEP_LABELS),
    *(Spellings.SYSTEM, Spellings.QUESTION, Spellings.WEIGHT, Spellings.FINISH_REASON, ("rank", "ranks")),
    tuple(name for name in Spellings.SCORES if not name.startswith("rank")),
)


@lru_cache(1024)
def names_media(column: str) -> bool:
    """Whether a column holds an image, a sound or a video, or says where one is, as `image_filename` does."""
    return column_key(column) in Spellings.MEDIA or bool(_MEDIA_COLUMN.fullmatch(column_key(column)))


def synonyms_among(fields: Collection[str]) -> tuple[tuple[str, ...], ...]:
    """Returns the groups of names that a task with these fields treats as one field."""
    return tuple(names for names in _SYNONYMS if set(names) <= set(fields))


FINISHED = (
    *("stop", "eos", "eos_token", "end_turn", "complete", "completed", "finish", "finished"),
    *("stop_sequence", "stop_criteria_met", "word", "tool_calls", "tool_call", "tool_use", "function_call"),
)
"""The finish reasons with which serving engines say that the model came to its end, to a stop string or to a call."""
CUT_OFF = (
    # A limit was reached.
    *("length", "model_length", "max_length", "max_tokens", "max_new_tokens", "max_output_tokens", "token_limit"),
    *("limit", "model_context_window_exceeded", "truncated", "incomplete", "error_limit", "too_many_tool_calls"),
    # The request was ended from outside, or failed.
    *("abort", "aborted", "cancelled", "canceled", "user_cancel", "timeout", "pause_turn", "load", "unload"),
    *("error", "failed", "repetition", "other", "unspecified", "unexpected_tool_call", "missing_thought_signature"),
    *("malformed_function_call", "malformed_tool_use", "malformed_model_output", "malformed_response"),
    # A filter stepped in.
    *("content_filter", "content_filtered", "guardrail_intervened", "refusal", "error_toxic", "safety", "recitation"),
    *("language", "blocklist", "prohibited_content", "spii", "model_armor", "no_image", "image_safety"),
    *("image_prohibited_content", "image_recitation", "image_other"),
)
"""The finish reasons with which serving engines say that the model had not come to an end."""

# The keys of a message.
ROLE_KEYS = ("role", "from", "speaker", "author", "type")
CONTENT_KEYS = ("content", "value", "parts", "text", "refusal")
CALL_KEYS = ("tool_calls", "function_call", "toolcalls", "function_calls")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TRAINED_KEYS = (
    *("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask"),
    *("train", "training", "trainable", "train_on_turn", "do_loss"),
)
UNTRAINED_KEYS = ("masked",)
UNCLEAR_KEYS = ("mask", "train_detail")
"""Keys that are refused: trainers give `mask` opposite meanings, and `train_detail` marks characters, not turns."""

CALL_ROLES = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response", "function_call_output"), "tool"),
}
EXCHANGE_KEYS = {
    "system": ("system",),
    "user": ("input", "human", "user", "query", "question"),
    "assistant": ("output", "assistant", "response", "answer"),
}
"""The keys of an object that has no role and holds a question and its answer, as xtuner writes it."""

# The parts of a message's content. A part's kind is its `type` or, for Gemini and Bedrock, its one key.
TEXT_KEYS = ("text", "value", "content", "refusal")
PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoningcontent"), "reasoning"),
    **dict.fromkeys(("tool_use", "tooluse", "tool_call", "function_call", "functioncall"), "call"),
    **dict.fromkeys(("tool_result", "toolresult", "function_response", "functionresponse"), "result"),
}
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params", "kwargs")
CALL_ID_KEYS = ("id", "call_id", "tooluseid")
RESULT_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "tooluseid", "toolcallid", "tool_id")
TOOL_NAME_KEYS = ("name", "tool_name", "function_name")
RESULT_KEYS = ("content", "response", "output", "value", "result")
RESPONSE_KEYS = ("tool_responses", "tool_results", "tool_response", "toolresponses")
DECLARATION_KEYS = ("functiondeclarations", "function_declarations")
SCHEMA_KEYS = ("input_schema", "inputSchema")

WINNERS = {
    **dict.fromkeys(("a", "modela", "responsea", "a>b", "a>>b", "b<a", "b<<a"), 0),
    **dict.fromkeys(("b", "modelb", "responseb", "b>a", "b>>a", "a<b", "a<<b"), 1),
    **dict.fromkeys(("tie", "tiebothbad", "bothbad", "bothgood", "draw", "equal", "a=b", "b=a"), 2),
}
"""Each winner label's class: 0 for A, 1 for B and 2 for a tie. Spaces, underscores and brackets are ignored."""


class Shape(NamedTuple):
    """A row format: a function that reads a row, and a test of whether a row has this format."""

    read: Callable[..., Any]
    fits: Callable[[Row], object] = lambda row: True
    """The default fits every row. It is for a list's last `Shape`, whose reader says what an unknown row lacks."""


def read_first_fit(shapes: Sequence[Shape], row: Row, *options: Any) -> Any:
    """Reads the row with the first of the `shapes` that fits it, and passes `options` on to that reader."""
    return next(shape for shape in shapes if shape.fits(row)).read(row, *options)
