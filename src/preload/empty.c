/* What a 32-bit program preloads. Its loader would complain of the real library. */
typedef int wfs_nothing;
