import io
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

from jax_engine import SamplingParams
from jax_engine.cli import chat
from jax_engine.core.engine import Engine
from tests.cli.scripted import DONE, answer, delta, event, refusal
from tests.serve.rig import MAIN, PATIENCE, ROOT, environment

SMALL = ("--max-num-batched-tokens", 32)


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def shown(text):
    kept = (letter for letter in text if letter != "\r")
    return "".join(
        f"\\x{ord(letter):02x}" if letter < "\xa0" and not letter.isprintable() and letter not in "\n\t" else letter
        for letter in kept
    )


@pytest.fixture
def say(command, monkeypatch):
    def say(lines, *words):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        return command("chat", *words)

    return say


def test_local_answers_equal_the_python_apis_around_a_message_that_is_too_long(say, tiny_folder, tiny_llm):
    status, out, err = say(["Why?", "x" * 1024, "And?"], "--system", "Hm.", tiny_folder, "--max-tokens", 9, *SMALL)
    messages = [{"role": "system", "content": "Hm."}]
    for question in ("Why?", "And?"):
        (result,) = tiny_llm.chat(
            messages + turns(question), SamplingParams(temperature=0, max_tokens=9), use_tqdm=False
        )
        messages += turns(question, result.outputs[0].text)
    assert (status, out) == (1, "".join(shown(message["content"]) + "\n" for message in messages[2::2]))
    (line,) = [line for line in err.splitlines() if "error" in line]
    assert "maximum context length is 1024" in line and "/clear" in line


def test_ctrl_c_aborts_a_local_request_and_the_next_is_answered(say, tiny_folder, monkeypatch):
    events = []
    interrupts = [signal.SIGINT]
    for name in ("submit", "abort"):
        real = getattr(Engine, name)
        spy = lambda self, ids, *rest, name=name, real=real: (events.append((name, *ids)), real(self, ids, *rest))  # noqa: E731
        monkeypatch.setattr(Engine, name, spy)
    monkeypatch.setattr(chat, "printable", lambda _: (interrupts and signal.raise_signal(interrupts.pop())) or "t")
    status, out, _ = say(["one", "two"], tiny_folder, "--max-tokens", 3, *SMALL)
    assert (status, out) == (0, "\nttt\n")
    assert events[:3] == [("submit", 0), ("abort", 0), ("submit", 1)]


def test_server_is_sent_the_conversation_the_key_and_only_the_given_options(say, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    server.play((200, [delta(reasoning="hm"), b": ping\n\n", delta("A"), DONE]), answer("B", "b"), answer("C"))
    result = say(["1", " ", "2", "/clear", "3"], "--url", f"{server.url}/v1", "--system-prompt", "S", "--top-k", 5)
    assert result == (0, "A\nBb\nC\n", "hm")
    assert server.heads == {("/v1/chat/completions", "Bearer secret")}
    assert server.bodies == [
        {"model": "first", "messages": [{"role": "system", "content": "S"}, *history], "top_k": 5, "stream": True}
        for history in (turns("1"), turns("1", "A", "2"), turns("3"))
    ]


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        (refusal(400, "too\nlong\x1b[2J"), r"HTTP 400: too long\x1b[2J"),
        ((502, [b"<html>" * 1000]), "HTTP 502: <html>"),
        ((200, [delta("half"), event(error={"message": "died"}), DONE]), "died"),
        ((200, [delta("half"), delta(finish_reason="abort"), DONE]), "abort"),
        ((200, [delta("half")]), "ended before"),
        ((200, [b"data: [1]\n\n"]), "not in OpenAI's format"),
    ],
)
def test_failed_turn_is_one_line_and_leaves_the_conversation_as_it_was(reply, named, say, server):
    server.play(answer("A"), reply, answer("C"))
    status, out, err = say("123", "--url", server.url)
    (line,) = err.splitlines()
    assert (status, out.replace("half\n", "")) == (1, "A\nC\n")
    assert named in line and len(line) < 600
    assert server.bodies[-1]["messages"] == turns("1", "A", "3")


def test_an_image_opens_each_conversation_and_is_not_added_to_later_messages(say, server, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(b"abc")
    server.script = lambda _: answer("A")
    say(["1", "2", "/clear", "3"], "--url", server.url, "--image", tmp_path / "photo.jpg")
    image = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,YWJj"}}
    first, third = ([image, {"type": "text", "text": text}] for text in "13")
    assert [body["messages"] for body in server.bodies] == [turns(first), turns(first, "A", "2"), turns(third)]


def test_control_characters_are_shown_as_text_and_sent_back_as_they_came(say, server):
    server.script = lambda _: answer("\x1b", "]52;c;eA==\x07\x9b2J\r\n\té")
    _, out, _ = say("12", "--url", server.url)
    assert out == "\\x1b]52;c;eA==\\x07\\x9b2J\n\té\n" * 2
    assert server.bodies[1]["messages"][1]["content"] == "\x1b]52;c;eA==\x07\x9b2J\r\n\té"


def test_server_that_is_down_is_one_line(command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        status, _, err = command("chat", "--url", f"http://{address}", "-q", "hi")
    assert (status, err.count("\n")) == (1, 1)
    assert address in err


def test_ctrl_c_on_a_terminal_stops_only_the_answer(server, cache_home):
    hung_up = []
    server.play((200, [delta("half"), lambda connection: hung_up.append(connection.recv(1))]), answer("whole"))
    terminal, child_side = pty.openpty()

    def read_until(text, seen=b""):
        while text not in seen:
            seen += os.read(terminal, 1)

    command = [sys.executable, "-c", f"import signal; signal.alarm({PATIENCE})\n{MAIN}", "chat", "--url", server.url]
    with subprocess.Popen(
        command, stdin=child_side, stdout=child_side, stderr=child_side, env=environment(cache_home), cwd=ROOT
    ) as process:
        os.close(child_side)
        read_until(b"> ")
        os.write(terminal, b"1\n")
        read_until(b"half")
        process.send_signal(signal.SIGINT)
        read_until(b"> ")
        os.write(terminal, b"2\n")
        read_until(b"whole")
        read_until(b"> ")
        os.write(terminal, b"\x04")
    os.close(terminal)
    assert (process.returncode, hung_up) == (0, [b""])
    assert server.bodies[1]["messages"] == turns("1", "half", "2")


def test_ctrl_c_twice_ends_a_chat_that_has_more_to_read(say, server, monkeypatch):
    monkeypatch.setattr(chat, "_SECONDS_BETWEEN_INTERRUPTS", PATIENCE)
    interrupt = lambda connection: (os.kill(os.getpid(), signal.SIGINT), connection.recv(1))  # noqa: E731
    server.script = lambda _: (200, [interrupt])
    with pytest.raises(KeyboardInterrupt):
        say("123", "--url", server.url)
    assert [body["messages"] for body in server.bodies] == [turns("1"), turns("2")]
