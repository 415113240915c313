from fp8_format.process.checkout import use_checkout

from .cli import main

if __name__ == "__main__":
    use_checkout()
    main()
