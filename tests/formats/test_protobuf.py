"""The wire reader gives offsets, and refuses what protobuf would."""

import pytest

import mmstore as mm
from mmstore.formats import protobuf
from mmstore.formats.protobuf import Invalid, Message, read_varint, refusing, signed
from tests.formats.wire import message, number


@pytest.mark.parametrize("value", [0, 1, 127, 128, 300, 2**32, 2**63 - 1, -1, -(2**63)])
def test_numbers(value):
    data = number(value)
    read, end = read_varint(b"x" + data + b"y", 1, len(data) + 2)
    assert (signed(read), end) == (value, len(data) + 1)
    assert protobuf.varint(read) == data


def test_a_nested_payload_is_found_by_its_offset_in_the_whole():
    data = message((1, 5), (3, message((9, "skipped"), (2, message((1, b"payload"))))))
    span = Message(memoryview(data)).message(3).message(2).span(1)
    assert span == (data.index(b"payload"), 7)


def test_absent_fields_are_empty_and_the_last_of_two_counts():
    found = Message(message((1, 5), (1, 6), (2, "a"), (2, b"\xff"), (4, b"\1\2"), (4, b"\xac\2")))
    assert (found.integer(1), found.text(2), found.packed(4)) == (6, "\\xff", [1, 2, 300])
    assert (found.integer(3), found.blob(3), found.fixed(3, 4)) == (0, b"", bytes(4))
    assert not found.has(3) and not found.message(3).has(1) and not list(found.messages(3))


MALFORMED = {
    "field_zero": b"\0\1",
    "group": b"\x0b",
    "no_value": b"\x08",
    "unfinished_number": b"\x08\x80",
    "65_bits": b"\x08" + b"\xff" * 9 + b"\2",
    "endless_number": b"\x08" + b"\x80" * 20 + b"\0",
    "long_length": b"\x0a" + number(2**62) + b"a",
    "short_fixed": b"\x0d\0\0\0",
}


@pytest.mark.parametrize("data", MALFORMED.values(), ids=MALFORMED)
def test_malformed_messages_name_the_file(data):
    with pytest.raises(mm.FormatError, match=r"a\.pb: invalid test"), refusing("a.pb", "test"):
        Message(data)


def test_a_nested_field_cannot_run_past_its_message():
    with pytest.raises(Invalid, match="cut short"):
        Message(message((1, b"\x0a\x05ab"), (2, "enough bytes follow"))).message(1)


def test_a_field_of_the_wrong_wire_type():
    with pytest.raises(Invalid, match="wire type"):
        Message(message((1, "text"))).integer(1)


def test_the_limit_on_fields_covers_nested_ones(monkeypatch):
    monkeypatch.setattr(protobuf, "MAX_FIELDS", 10)
    outer = Message(message(*[(1, message((1, 1), (2, 2)))] * 4))
    with pytest.raises(Invalid, match="limit of 10"):
        list(outer.messages(1))
