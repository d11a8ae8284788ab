//! The pages of the manual that define what a program may rely on. The rest is in the package's
//! `docs/` folder.

// Markdown takes a link's first definition, so these replace the file names at the end of a page.
macro_rules! pages {
    ($($module:ident: $file:literal),*) => {
        $(
            #[doc = "[checker]: crate::manual::testing"]
            #[doc = "[checker-kernels]: crate::manual::testing#kernels"]
            #[doc = "[experts]: crate::manual::experts"]
            #[doc = "[glossary]: crate::manual::glossary"]
            #[doc = "[hosts]: crate::Collectives"]
            #[doc = "[kernels]: crate::manual::kernels"]
            #[doc = "[kernel-model]: crate::manual::kernels#memory-model"]
            #[doc = "[memory model]: crate::manual::memory_model"]
            #[doc = "[queue-limit]: crate::Error::QueueFull"]
            #[doc = "[settings]: crate::Settings"]
            #[doc = ""]
            #[doc = include_str!(concat!("../docs/", $file))]
            pub mod $module {}
        )*

        #[test]
        fn no_link_to_a_file_is_left_in_rustdoc() {
            for page in [$(include_str!(concat!("../docs/", $file))),*] {
                let mut inline = page.split("](").skip(1);
                assert_eq!(inline.find(|link| !link.starts_with('#')), None, "use a reference");
                for (label, _) in page.lines().filter_map(|line| line.strip_prefix('[')?.split_once("]: ")) {
                    let definition = format!("\"[{label}]: crate::");
                    assert!(include_str!("manual.rs").contains(&definition), "define [{label}] here");
                }
            }
        }
    };
}

pages!(experts: "experts.md", glossary: "glossary.md", kernels: "kernels.md", memory_model: "memory-model.md", testing: "testing.md");
