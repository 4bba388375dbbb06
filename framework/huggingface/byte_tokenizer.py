"""The tokenizer "bytes", which needs no download and no training."""

from typing import Any

from framework.errors import import_extra

BYTES = "bytes"


def byte_tokenizer(**options: Any) -> Any:
    """The tokens 0 to 255 are the bytes of UTF-8. 256 ends a text, and 257 pads."""
    transformers = import_extra("transformers", "transformers", f'The tokenizer "{BYTES}"')
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # The library spells a printable byte as itself, and the others, in their order, with the characters from 256 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    special = {"eos_token": "<|endoftext|>", "pad_token": "<|pad|>"}
    core.add_special_tokens(list(special.values()))
    defaults = {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special | defaults | options)
