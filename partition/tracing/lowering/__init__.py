"""Equations as the operations of one device, with the messages between devices."""
