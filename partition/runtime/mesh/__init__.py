"""The devices and the processes that a program runs on."""
