"""The tokenizer of an exported model, which carries this file. It needs only transformers.

A sparse model was trained on texts that start with one beginning-of-sequence (BOS) token.

- A text gets exactly one BOS token in front, also if it already starts with one.
- A chat becomes exactly the tokens of its template, because `apply_chat_template` asks for no
  special tokens.
"""

from typing import Any

from transformers import BatchEncoding, PreTrainedTokenizerFast
from transformers.utils import PaddingStrategy

UNPADDED = {"padding_strategy": PaddingStrategy.DO_NOT_PAD, "return_tensors": None}


class SparseTokenizer(PreTrainedTokenizerFast):
    """A tokenizer whose backend adds BOS, except to a text that brings its own.

    It must not define `__init__`: transformers would then load only a part of tokenizer.json.
    """

    _auto_class = "AutoTokenizer"  # makes `save_pretrained` copy this file

    def _encode_plus(
        self, text: Any, text_pair: Any = None, add_special_tokens: bool = True, **options: Any
    ) -> Any:
        """Encode one text or a batch. Both `encode` and `__call__` come through here."""
        encode = super()._encode_plus
        adds_bos = add_special_tokens and self.num_special_tokens_to_add() > 0
        if not adds_bos or options.get("is_split_into_words"):
            return encode(text, text_pair, add_special_tokens, **options)

        is_batch = isinstance(text, list | tuple)
        texts = list(text) if is_batch else [text]
        counts = [self._count_leading_bos(each) for each in texts]
        if not any(counts):
            return encode(text, text_pair, True, **options)

        # Where a text starts with several BOS tokens, keep the last of them.
        for row, count in enumerate(counts):
            if count > 1:
                texts[row] = texts[row].replace(self.bos_token, "", count - 1)
        if all(counts):
            return encode(texts if is_batch else texts[0], text_pair, False, **options)

        # Only some texts bring their own BOS. Encode each alone, and then pad them together.
        unpadded = options | UNPADDED
        pairs = text_pair or [None] * len(texts)
        rows = [
            encode(each, pair, count == 0, **unpadded)
            for each, pair, count in zip(texts, pairs, counts, strict=True)
        ]
        return self._pad_together(rows, options)

    def _count_leading_bos(self, text: Any) -> int:
        """Return how many BOS tokens `text` itself starts with."""
        if not isinstance(text, str) or self.bos_token not in text:
            return 0
        ids = super()._encode_plus(text, add_special_tokens=False, verbose=False)["input_ids"]
        return next((at for at, token in enumerate(ids) if token != self.bos_token_id), len(ids))

    def _pad_together(self, rows: list[BatchEncoding], options: dict[str, Any]) -> BatchEncoding:
        """Join rows that were encoded alone into the batch that `options` asks for."""
        batch = self.pad(
            rows,
            padding=options.get("padding_strategy", False),
            max_length=options.get("max_length"),
            pad_to_multiple_of=options.get("pad_to_multiple_of"),
            padding_side=options.get("padding_side"),
            return_attention_mask=options.get("return_attention_mask"),
            verbose=False,
        )
        # `pad` leaves out the characters that each token spans. A pad token spans none.
        pads_left = (options.get("padding_side") or self.padding_side) == "left"
        for row, spans in enumerate(batch.get("offset_mapping", [])):
            pads = [(0, 0)] * (len(batch["input_ids"][row]) - len(spans))
            batch["offset_mapping"][row] = pads + spans if pads_left else spans + pads
        return batch.convert_to_tensors(options.get("return_tensors"))
