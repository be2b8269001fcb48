"""Many tasks: `map` and `imap`, their journal, and the engines that run them."""
