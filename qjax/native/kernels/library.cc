// The library is one translation unit, which compiles fastest.
#include "entry_forward.h"
#include "entry_gradient.h"
#include "entry_interpreter.h"
#include "entry_peak.h"
