"""`python -m valid_ext` is `valid`, for launchers such as torchrun."""

from _valid_command import main

main()
