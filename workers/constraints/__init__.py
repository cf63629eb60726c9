"""Constrained output, through llguidance, which never runs in a worker.

A schema, regex or grammar is a program that a caller wrote: compiling or following it can overflow the stack or take
any amount of time and memory. So each distinct constraint gets a process with limits, which compiles it and then
computes its masks. Nothing in this package imports torch, so those processes are small and start quickly.

The process stays after compiling, because only a process can be ended in the middle of a mask.
"""
