// What DeepSpeed 0.19's keys mean. Each function gives some of a file's keys their verdict.
#pragma once

#include "src/config/deepspeed/translation.h"

namespace sluice::config::deepspeed {

void take_batch(Translation& file, int ranks);
void take_precision(Translation& file);
void take_loss_scale(Translation& file);  // after the precision
void take_optimizer(Translation& file);
void take_scheduler(Translation& file);  // after the optimizer, whose rate it may replace

void take_placement(Translation& file);

// The keys that set nothing. Last.
void explain_other_keys(Translation& file);

}  // namespace sluice::config::deepspeed
