"""The bytes that each token stands for, so that the trainer can turn ids into text itself."""

import re
import struct

from tokenizers import Tokenizer, decoders

BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def table(backend: Tokenizer) -> bytes:
    """For every id in turn, a 32-bit length and that many bytes. Special tokens have none."""
    spellings = _spell(backend)
    size = max(spellings, default=-1) + 1
    entries = (spellings.get(token, b"") for token in range(size))
    return b"".join(struct.pack("<I", len(entry)) + entry for entry in entries)


def _spell(backend: Tokenizer) -> dict[int, bytes]:
    added = backend.get_added_tokens_decoder()
    pieces = {token: piece for piece, token in backend.get_vocab().items() if token not in added}
    spellings = {token: each.content.encode() for token, each in added.items() if not each.special}
    if isinstance(backend.decoder, decoders.ByteLevel):
        alphabet = _byte_level_alphabet()
        return spellings | {
            token: b"".join(alphabet.get(letter) or letter.encode() for letter in piece)
            for token, piece in pieces.items()
        }

    # A decoder treats a text's first piece differently, so each is decoded after another.
    decode = backend.decoder.decode if backend.decoder else " ".join
    lead = len(decode(["a"]))
    has_byte_tokens = getattr(backend.model, "byte_fallback", False)
    for token, piece in pieces.items():
        byte = BYTE_TOKEN.fullmatch(piece) if has_byte_tokens else None
        spellings[token] = bytes.fromhex(byte[1]) if byte else decode(["a", piece])[lead:].encode()
    return spellings


def _byte_level_alphabet() -> dict[str, bytes]:
    """GPT-2's: a byte that prints in Latin-1 stands for itself, and the rest follow from U+0100."""
    printing = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printing))
    letters = [*printing, *range(0x100, 0x100 + len(others))]
    return {chr(code): bytes([byte]) for code, byte in zip(letters, printing + others, strict=True)}
