//! Turning text into tokens and back, and knowing which tokens end it.

use std::path::Path;

use serde::Deserialize;
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub struct Text(Tokenizer);

impl Text {
    /// With the tokenizer of the model in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let mut tokenizer = Tokenizer::from_file(&path).map_err(|error| {
            let fix = "Download it, or give token ids with --prompt";
            format!("{}: {error}. {fix}", path.display())
        })?;
        // The file may hold settings for training, which would cut or pad the prompt.
        (tokenizer.with_padding(None).with_truncation(None)).map_err(|error| error.to_string())?;
        Ok(Self(tokenizer))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = (self.0.encode(text, true)).map_err(|error| format!("--text: {error}"))?;
        match encoding.get_ids() {
            [] => Err("--text has no tokens. Give some text to continue".into()),
            tokens => Ok(tokens.to_vec()),
        }
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        Ok((self.0.decode(tokens, true)).map_err(|error| error.to_string())?)
    }
}

/// As in transformers, the settings for generating overrule the model's.
pub fn end_tokens(folder: &Path) -> Result<Vec<u32>> {
    #[derive(Deserialize)]
    struct Settings {
        eos_token_id: Option<Tokens>,
    }

    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "`eos_token_id` must be a token id or a list of them"
    )]
    enum Tokens {
        One(u32),
        Several(Vec<u32>),
    }

    let paths = ["generation_config.json", "config.json"].map(|file| folder.join(file));
    for path in paths.iter().filter(|path| path.exists()) {
        let read = || -> Result<Settings> { Ok(serde_json::from_slice(&std::fs::read(path)?)?) };
        let settings = read().map_err(|error| format!("{}: {error}", path.display()))?;
        match settings.eos_token_id {
            Some(Tokens::One(token)) => return Ok(vec![token]),
            Some(Tokens::Several(tokens)) => return Ok(tokens),
            None => {}
        }
    }
    Ok(Vec::new())
}
