#include "../sse2/survey.h"
