#include "source/interrupt.h"

static _Thread_local wfs_interrupt current;

wfs_interrupt wfs_interrupt_set(wfs_interrupt hook)
{
    wfs_interrupt outer = current;
    current = hook;
    return outer;
}

void wfs_interrupt_restore(const wfs_interrupt *outer)
{
    current = *outer;
}

bool wfs_is_flag_set(void *flag)
{
    return *(atomic_bool *)flag;
}

bool wfs_is_interrupted(void)
{
    return current.is_due && current.is_due(current.context);
}
