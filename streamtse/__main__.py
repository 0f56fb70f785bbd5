"""`python -m streamtse`, which is how torchrun starts it."""

from streamtse.cli.main import main

if __name__ == "__main__":
    main()
