"""Reading pickles as data. Nothing that one names is imported, looked up or called.

`parsing` turns opcodes into a description of calls. `building` gives that description to a fixed
table of constructors, to which `python` and `arrays` contribute. `flattening` makes `Contents`.
`limits` bounds what all of that may cost, and `leftovers` keeps what it drops for `mmstore info`.
"""
