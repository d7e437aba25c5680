//! The architectures of llama.cpp that our families map to.

use std::fmt;

use latentq_model::{Model, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Llama,
    GraniteMoe,
    Qwen3,
    Qwen3Moe,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    NemotronH,
    NemotronHMoe,
    KimiLinear,
    KimiK3,
}

impl Architecture {
    pub fn of(model: &Model) -> Option<Self> {
        Some(match (model.inventory.family, model.inventory.bulk_role() == Role::Experts) {
            ("llama", _) => Self::Llama,
            ("granitemoe", _) => Self::GraniteMoe,
            ("qwen3" | "qwen3_moe", false) => Self::Qwen3,
            ("qwen3" | "qwen3_moe", true) => Self::Qwen3Moe,
            ("qwen3_next", true) => Self::Qwen3Next,
            ("qwen3_5" | "qwen3_5_moe", false) => Self::Qwen35,
            ("qwen3_5" | "qwen3_5_moe", true) => Self::Qwen35Moe,
            ("nemotron_h", false) => Self::NemotronH,
            ("nemotron_h", true) => Self::NemotronHMoe,
            ("kimi_linear", true) => Self::KimiLinear,
            ("kimi_k3", true) => Self::KimiK3,
            _ => return None,
        })
    }

    pub fn is_kimi(self) -> bool {
        matches!(self, Self::KimiLinear | Self::KimiK3)
    }

    pub fn is_nemotron(self) -> bool {
        matches!(self, Self::NemotronH | Self::NemotronHMoe)
    }

    pub fn is_qwen3_5(self) -> bool {
        matches!(self, Self::Qwen35 | Self::Qwen35Moe)
    }

    pub fn has_delta_net(self) -> bool {
        self.is_qwen3_5() || self == Self::Qwen3Next
    }

    /// Whether llama.cpp b9222 loads the global scales of its NVFP4 tensors, and then leaves some of them out.
    pub fn once_ignored_scales(self) -> bool {
        matches!(self, Self::GraniteMoe | Self::Qwen3Next | Self::KimiLinear)
    }

    /// Whether its rope turns neighbouring dimensions together, and not the two halves of a head.
    pub fn rotates_neighbours(self) -> bool {
        matches!(self, Self::Llama | Self::GraniteMoe)
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Llama => "llama",
            Self::GraniteMoe => "granitemoe",
            Self::Qwen3 => "qwen3",
            Self::Qwen3Moe => "qwen3moe",
            Self::Qwen3Next => "qwen3next",
            Self::Qwen35 => "qwen35",
            Self::Qwen35Moe => "qwen35moe",
            Self::NemotronH => "nemotron_h",
            Self::NemotronHMoe => "nemotron_h_moe",
            Self::KimiLinear => "kimi-linear",
            Self::KimiK3 => "kimi-k3",
        })
    }
}
