"""The one rule for which tokens a prompt becomes.

- Text gets exactly one beginning-of-sequence token in front, as in training.
- A chat, which is a list of messages, becomes exactly the tokens of the model's chat template.
- Token ids are used as they are.
"""

from collections.abc import Mapping
from typing import Any

import jinja2
import torch
from torch import Tensor

from ..support.errors import InputError

Chat = list[Mapping[str, Any]]
KINDS_OF_PROMPT = (
    'Give text, a chat as a list of {"role": …, "content": …}, or whole numbers as token ids.'
)


def is_chat(prompt: Any) -> bool:
    """Return whether `prompt` is a list of messages."""
    return isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt)


def chat_text(tokenizer: Any, chat: Chat, model_name: str) -> str:
    """Return the chat as its template writes it, up to where the model is to speak.

    If the last message is the assistant's, the model goes on with that message.
    """
    for message in chat:
        is_message = isinstance(message, Mapping) and all(
            isinstance(message.get(name), str) for name in ("role", "content")
        )
        if not is_message:
            raise InputError(f'The message {message!r:.60} needs text as "role" and "content".')
    if not tokenizer.chat_template:
        raise InputError(f"{model_name} has no chat template. Give text, or use a chat model.")
    goes_on = chat[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            list(chat),
            tokenize=False,
            add_generation_prompt=not goes_on,
            continue_final_message=goes_on,
        )
    except (jinja2.TemplateError, ValueError) as error:
        raise InputError(f"The chat template of {model_name} refuses this chat: {error}") from None


def as_ids(ids: Any) -> Tensor:
    """Return token ids as [batch, pos]. They may also be what a tokenizer returns."""
    if isinstance(ids, Mapping) and "input_ids" in ids:
        if not torch.as_tensor(ids.get("attention_mask", 1)).all():
            raise InputError("These token ids are padded. Give each prompt without its padding.")
        ids = ids["input_ids"]
    refusal = InputError(f"{ids!r:.60} is no prompt. {KINDS_OF_PROMPT}")
    try:
        ids = torch.atleast_2d(torch.as_tensor(ids))
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise refusal from error
    if ids.ndim != 2 or ids.numel() == 0 or ids.is_floating_point():
        raise refusal
    return ids
