// FakeProcessGroup.hpp includes the real one, which needs Python, and uses nothing of it.
#pragma once
