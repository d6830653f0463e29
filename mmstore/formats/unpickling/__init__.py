"""Reading pickles as data. Nothing that one names is imported, looked up or called.

`parser` turns opcodes into a description of calls, within limits on what that may cost. `builder`
gives that description to a fixed table of `constructors`, makes `Contents`, and keeps what it drops
for `mmstore info`.
"""
