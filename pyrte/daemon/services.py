"""Serving requests: here, or by way of the tree at the daemon that has the answer."""

from __future__ import annotations

import os

from pyrte import error_classes
from pyrte.errors import PyrteError
from pyrte.wire import in_tree
from pyrte.wire.protocol import Generic, T, Table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Concatenate

    from pyrte.wire.protocol import Fields, Handlers, Message
    from pyrte.wire.records import Call, InTree, Request
    from pyrte.wire.tree import Tree


class Reply(Generic[T]):
    """The way back to whoever made a request: a rank, another daemon of the tree, or another job."""

    def __init__(self, answer: Callable[[T, Sequence[int]], object], refuse: Callable[[int, str], object]) -> None:
        self._answer = answer
        self._refuse = refuse
        self.wanted = True  # until it is answered, or the asker goes away
        self.on_withdrawal: Callable[[], object] | None = None

    def _conclude(self, action: Callable[..., object] | None, *values: object) -> None:
        """The callbacks often refer back to this reply. Dropping them spares the garbage collector a cycle."""
        self.wanted, self.on_withdrawal = False, None
        del self._answer, self._refuse
        if action is not None:
            action(*values)

    def __call__(self, value: T, fds: Sequence[int] = ()) -> None:
        if self.wanted:
            self._conclude(self._answer, value, fds)
        else:
            for fd in fds:
                os.close(fd)

    def fail(self, error: int, text: str) -> None:
        if self.wanted:
            self._conclude(self._refuse, error, text)

    def withdraw(self) -> None:
        """The asker no longer waits."""
        if self.wanted:
            self._conclude(self.on_withdrawal)


def reply_over_wire(send: Callable[[int, object, Sequence[int]], object]) -> Reply[object]:
    """For an asker in another process. `send` gets the error class, the value or the error's text, and descriptors."""
    return Reply(lambda value, fds: send(error_classes.SUCCESS, value, fds), lambda error, text: send(error, text, ()))


class Services(Table):
    """Each handler takes the Reply, and then its request's fields. It may keep the Reply and answer later."""

    def __init__(self, tree: Tree, messages: Handlers[InTree], load_more: Callable[[], object]) -> None:
        super().__init__(load_more)
        self._tree = tree
        self._asked: dict[int, Reply[object]] = {}
        self._serving: dict[tuple[int, int], Reply[object]] = {}  # for other daemons
        self._questions = 0
        messages.on(in_tree.ask)(self._asked_by)
        messages.on(in_tree.withdraw_question)(self._withdrawn)
        messages.on(in_tree.answer)(self._answered)

    def on(
        self, request: Message[Fields, Call[T]]
    ) -> Callable[[Callable[Concatenate[Reply[T], Fields], object]], None]:
        return self._adder(request)

    def leave_to(self, target: int, request: Message[..., Request]) -> None:
        """Have another daemon serve every such request."""
        self._adder(request)(lambda reply, *fields: self._forward(target, request(*fields), reply))

    def serve(self, request: Request, reply: Reply[object]) -> None:
        try:
            self._call(request, reply)
        except (PyrteError, OSError) as error:
            reply.fail(error_classes.ERR_OTHER, str(error))

    def ask(self, target: int, request: Call[T], reply: Reply[T]) -> None:
        """Have a daemon of the tree serve a request."""
        self._forward(target, request, reply)  # type: ignore[arg-type]

    def _forward(self, target: int, request: Request, reply: Reply[object]) -> None:
        here = self._tree.index
        if target == here:
            self.serve(request, reply)
            return
        number = self._questions = self._questions + 1
        self._asked[number] = reply

        def withdraw() -> None:
            del self._asked[number]
            self._tree.send(target, in_tree.withdraw_question(here, number))

        reply.on_withdrawal = withdraw
        self._tree.send(target, in_tree.ask(here, number, request))

    def _asked_by(self, origin: int, number: int, request: Request) -> None:
        def answer(error: int, value: object, _fds: object) -> None:
            del self._serving[origin, number]
            self._tree.send(origin, in_tree.answer(number, error, value))

        self._serving[origin, number] = reply_over_wire(answer)
        self.serve(request, self._serving[origin, number])

    def _withdrawn(self, origin: int, number: int) -> None:
        if (origin, number) in self._serving:
            self._serving.pop((origin, number)).withdraw()

    def _answered(self, number: int, error: int, value: object) -> None:
        if number not in self._asked:
            return
        if error:
            self._asked.pop(number).fail(error, str(value))
        else:
            self._asked.pop(number)(value)
