import sys

from cudnn_jax._cli import main

if __name__ == "__main__":
    sys.exit(main())
