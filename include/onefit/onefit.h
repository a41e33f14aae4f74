// The whole public interface.
#pragma once

#include "onefit/engine.h"
#include "onefit/quantize.h"
#include "onefit/service.h"
#include "onefit/trainer.h"
