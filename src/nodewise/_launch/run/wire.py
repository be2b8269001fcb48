"""Messages from agents, as lines that survive srun's merging of many tasks' output into one stream."""

import json
from collections import defaultdict
from typing import Any

_MARK = b"\x1enodewise "
_PIECE = 900  # srun keeps a line whole only up to 1,024 bytes

Message = list[Any]  # a kind, and its fields


def encode(node: int, message: Message) -> bytes:
    text = json.dumps(message).encode()
    return b"".join(
        b"%s%d %d %s\n" % (_MARK, node, start + _PIECE >= len(text), text[start : start + _PIECE])
        for start in range(0, len(text), _PIECE)
    )


class Decoder:
    def __init__(self) -> None:
        self._rest = b""
        self._pieces: dict[int, list[bytes]] = defaultdict(list)

    def feed(self, data: bytes) -> list[tuple[int | None, Message]]:
        """The messages that are now whole. What a site's prolog prints comes as `stray`, from no node."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        messages: list[tuple[int | None, Message]] = []
        for line in lines:
            stray, mark, ours = line.partition(_MARK)
            if stray:
                messages.append((None, ["stray", stray + b"\n"]))
            if not mark:
                continue
            try:
                number, last, piece = ours.split(b" ", 2)
                node = int(number)
                self._pieces[node].append(piece)
                if last == b"1":
                    messages.append((node, json.loads(b"".join(self._pieces.pop(node)))))
            except ValueError:  # the agent was killed while it wrote
                continue
        return messages
