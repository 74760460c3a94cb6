// The slots to which a span writes its recurrent state on the way: a snapshot, and those that drafts roll back to.
#pragma once
#include "common/primitives.slang"

// The slot that gets the state after a row of the step, or -1. See step_table.py.
int slot_after(StepView step, int row) { return ((int*)(step.rows + step.header.rows))[1 + row]; }
