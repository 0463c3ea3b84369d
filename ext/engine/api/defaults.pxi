# The constants that are defaults of users' arguments. From here on the compiler writes out their values, because
# inspect.signature cannot look up a name in the signature of a compiled method. They must equal those of system.pxi.

DEF ANY_SOURCE = -2
DEF ANY_TAG = -1
DEF ORDER_C = 0
DEF LOCK_EXCLUSIVE = 1
