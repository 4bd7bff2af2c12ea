// Look-ups in a DeviceHashMap.
#pragma once
