"""What runs when a container is created: standard library only, and little of it.

json, re, typing and pathlib each cost about as much as starting the interpreter, so they stay out.
"""
