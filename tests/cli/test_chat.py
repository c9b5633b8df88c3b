"""`chat` in a process of its own, on a pseudo-terminal and on pipes."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import time

import pytest

# The real command, which also reports each conversation that it asks about, and its caches so far.
# "Go on" gets a long, slow reply, and "Wait" a prompt that takes long to read.
WATCHED = """
import fcntl, json, os, sys, termios, time
from moejax.cli import main
from moejax.engine.scheduler import Scheduler
from moejax.model import Model

if sys.stdin.isatty():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
log, stream, step, last = int(sys.argv.pop()), Model.stream, Scheduler.step, {}
schedulers = set()

def watched(model, messages, **options):
    last["asked"] = messages[-1]["content"]
    if last["asked"] == "Go on":
        options |= {"ignore_stop": True, "max_tokens": 1200}
    last["messages"] = messages
    return stream(model, messages, **options)

def slow(scheduler):
    schedulers.add(scheduler)
    if "messages" in last:
        os.write(log, json.dumps([last.pop("messages"), len(schedulers)]).encode() + b"\\n")
    time.sleep({"Go on": 0.1, "Wait": 600}.get(last.get("asked"), 0))
    return step(scheduler)

Model.stream, Scheduler.step = watched, slow
main()
"""


class Chat:
    def __init__(self, store, typed):
        (self.log, log), self.unread = os.pipe(), {}
        self.screen, output = pty.openpty() if typed else os.pipe()
        source, self.keys = (output, self.screen) if typed else os.pipe()
        options = ["--max-tokens", "4", "--gate", "all", "--threads", "1"]
        self.process = subprocess.Popen(
            [sys.executable, "-c", WATCHED, "chat", store, *options, str(log)],
            stdin=source,
            stdout=output,
            stderr=output,
            pass_fds=[log],
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        )
        for descriptor in {log, source, output}:
            os.close(descriptor)

    def wait_for(self, mark, source=None):
        """What came before it."""
        source, deadline = source or self.screen, time.monotonic() + 300
        while mark not in (seen := self.unread.get(source, b"")):
            assert select.select([source], [], [], max(0, deadline - time.monotonic()))[0], seen
            self.unread[source] = seen + os.read(source, 4096)
            assert self.unread[source] != seen
        before, _, self.unread[source] = seen.partition(mark)
        return before

    def send(self, keys):
        """Returns the conversation that the model then gets."""
        os.write(self.keys, keys)
        conversation, self.caches = json.loads(self.wait_for(b"\n", self.log))
        return conversation

    def at_prompt(self):
        self.wait_for(b"\x1b[?2004h")  # The editor asks the terminal to mark what is pasted.

    def type(self, keys):
        self.at_prompt()
        conversation = self.send(keys)
        self.wait_for(b"\x1b[?2004l")
        return [message["content"] for message in conversation]


@pytest.fixture
def start(store):
    started = []
    yield lambda typed: started.append(Chat(store, typed)) or started[-1]
    for chat in started:
        chat.process.kill()
        chat.process.wait()


def test_editing_history_pasting_and_ctrl_c(start):
    chat = start(typed=True)
    assert chat.type(b"ac\x1b[Db\x01\xc3\xa9\r") == ["éabc"]  # Left, and Ctrl-A.
    assert chat.type(b"\x1b[A!\r")[::2] == ["éabc", "éabc!"]  # Up.
    assert chat.type(b"\x1b[200~a\r\r  b\r\x1b[201~c\x1b\rd\r")[4:] == ["a\n\n  b\nc\nd"]
    chat.at_prompt()
    os.write(chat.keys, b"discarded\x03")
    chat.wait_for(b"ends the chat")

    assert chat.type(b"Wait\r")[6:] == ["Wait"]
    os.write(chat.keys, b"\x03")
    chat.wait_for(b"(stopped; that message is forgotten)")
    assert chat.type(b"Go on\r")[6:] == ["Go on"]
    chat.wait_for("\ufffd".encode())  # Random bytes soon have one that is no character.
    os.write(chat.keys, b"\x03")
    chat.wait_for(b"(stopped)")
    asked, partial, following = chat.type(b"And?\r")[6:]
    assert (asked, following) == ("Go on", "And?") and 0 < len(partial) < 300
    assert chat.caches == 2  # Only the stop inside a step cost one.

    chat.at_prompt()
    os.write(chat.keys, b"\x1b[200~" + b"x" * 1500 + b"\x1b[201~\r")
    chat.wait_for(b"(/clear starts anew)")
    assert chat.type(b"Still there?\r")[8::2] == ["And?", "Still there?"]
    assert chat.type(b"\x12bc!\r\r")[-1] == "éabc!"  # Ctrl-R searches.
    chat.at_prompt()
    os.write(chat.keys, b"\x04")
    assert chat.process.wait(60) == 0


@pytest.mark.exhaustive
def test_with_piped_input_a_second_ctrl_c_ends_the_program(start):
    chat = start(typed=False)
    chat.send(b"Wait\n")
    chat.process.send_signal(signal.SIGINT)
    chat.wait_for(b"(stopped")
    assert chat.send(b"Wait\n") == [{"role": "user", "content": "Wait"}]
    chat.process.send_signal(signal.SIGINT)
    assert chat.process.wait(60) == 130
