// The grid-stride loop that goes with a LaunchPlan.
#pragma once
