import steady

assert steady.WORKS
