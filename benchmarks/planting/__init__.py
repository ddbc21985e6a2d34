"""Small faults in a module's functions, for `routing_faults.py`. They exist only in memory.

faults   lists the faults that a module could have
fence    makes an overrun of the scratch memory a crash
patches  puts one into the running module, or probes that tell which of them would change a value
"""
