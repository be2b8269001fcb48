# Made `commands/` and `out/` at that commit.
nodewise map --resume commands --output 'out/{}' 'mkdir {out}; echo {} | tr a-z A-Z > {out}/word; echo did {}' one two
