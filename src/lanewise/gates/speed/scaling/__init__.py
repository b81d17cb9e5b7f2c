"""A model of how plans would run on more cores than this machine has: real bands, timed here, on imagined threads."""
