//! Continues prompts as one batch, which each joins when there is room and leaves when it is finished.

use std::borrow::Borrow;
use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Result, ensure};
use latentq_model::{Cache, Model};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::decoder::{Pass, Wanted};
use crate::prefixes::{marks, shared_length};
use crate::reply::Reply;
use crate::{Completion, Finish, Prompt, Runtime, Settings};

/// Room for more tokens than this is made as they come.
const MOST_EXPECTED: usize = 1024;

/// Hears a prompt's place in the list and its new text, and may end that continuation.
type Listener<'a> = &'a mut dyn FnMut(usize, &str) -> ControlFlow<()>;

/// A prompt in the batch.
struct Member {
    index: usize,
    reply: Reply,
    generator: ChaCha8Rng,
}

impl<M: Borrow<Model> + Sync> Runtime<M> {
    /// Continues every prompt.
    pub fn generate(&mut self, prompts: &[Prompt], settings: &Settings) -> Result<Vec<Completion>> {
        self.stream(prompts, settings, &mut |_, _| ControlFlow::Continue(()))
    }

    /// The same, showing `listener` each prompt's place in the list and its new text. It may end that continuation.
    pub fn stream(&mut self, prompts: &[Prompt], settings: &Settings, listener: Listener) -> Result<Vec<Completion>> {
        settings.check()?;
        ensure!(prompts.iter().all(|prompt| !prompt.tokens.is_empty()), "the prompt is empty; give some text");
        // Prompts that share a prefix follow one another, so few snapshots are needed at a time.
        let mut order = Vec::from_iter(0..prompts.len());
        order.sort_by_key(|&index| &prompts[index].tokens);
        let shared = |pair: &[usize]| shared_length(&prompts[pair[0]].tokens, &prompts[pair[1]].tokens);
        let neighbours: Vec<_> = order.windows(2).map(shared).collect();
        let room = settings.cache_bytes.unwrap_or(self.decoder.device().working_memory() / 2);

        let (mut members, mut caches) = (Vec::<Member>::new(), Vec::<Cache>::new());
        let (mut completions, mut waiting) = (vec![Completion::default(); prompts.len()], order.iter().enumerate());
        loop {
            let has_room = members.len() < settings.batch && expected_bytes(&members, &caches, settings) <= room;
            if let Some((turn, &index)) = has_room.then(|| waiting.next()).flatten() {
                let (mut member, cache, token) = self.admit(&prompts[index], index, &neighbours[turn..], settings)?;
                self.accept(&mut member, token, settings, listener)?;
                members.push(member);
                caches.push(cache);
            } else if members.is_empty() {
                break;
            } else {
                let latest: Vec<_> =
                    members.iter().filter_map(|member| member.reply.completion.tokens.last().copied()).collect();
                let (start, pass) = (Instant::now(), self.decoder.pass(&latest, &mut caches, Wanted::All)?);
                let tokens = self.draw(&pass, &mut members, settings)?.map_or_else(|| self.likeliest(&pass), Ok)?;
                self.recorder.add_step(
                    &self.decoder,
                    tokens.len(),
                    start.elapsed(),
                    settings.counts_routes.then_some(&pass),
                )?;
                members
                    .iter_mut()
                    .zip(tokens)
                    .try_for_each(|(member, token)| self.accept(member, token, settings, listener))?;
            }
            while let Some(at) = members.iter().position(|member| member.reply.is_finished) {
                let (Member { index, reply, .. }, cache) = (members.remove(at), caches.remove(at));
                self.recorder.add_footprint(&cache);
                if settings.remembers {
                    let seen = prompts[index].tokens.iter().chain(&reply.completion.tokens).take(cache.tokens());
                    self.prefixes.keep(seen.copied().collect(), cache);
                }
                completions[index] = reply.completion;
            }
        }
        if !settings.remembers {
            self.prefixes.clear();
        }
        Ok(completions)
    }

    /// Runs a prompt in chunks, from the best snapshot on, and chooses its first token.
    fn admit(
        &mut self,
        prompt: &Prompt,
        index: usize,
        neighbours: &[usize],
        settings: &Settings,
    ) -> Result<(Member, Cache, u32)> {
        let (Prompt { tokens, settled }, device, admitted) = (prompt, self.decoder.device(), Instant::now());
        // The last token always runs, since a snapshot holds no logits.
        let mut cache = self.prefixes.restore(device, &tokens[..tokens.len() - 1])?;
        cache.expect(tokens.len() + settings.max_tokens.min(MOST_EXPECTED));
        let completion =
            Completion { prompt_tokens: tokens.len(), reused_tokens: cache.tokens(), ..Completion::default() };
        let mut marks = marks(neighbours, cache.tokens(), tokens.len() - 1);
        let is_recurrent = self.decoder.model().state_bytes_per_sequence() > 0;
        marks.extend(Some(*settled).filter(|_| settings.remembers && is_recurrent));
        let reply = Reply::new(completion, self.tokenizer.text_stream(tokens));
        let mut member = Member { index, reply, generator: settings.sampling.generator(index) };
        loop {
            let (first, start) = (cache.tokens(), Instant::now());
            let ends = marks.iter().copied().filter(|&mark| mark > first);
            let end = ends.fold(tokens.len().min(first.saturating_add(self.decoder.chunk.max(1))), usize::min);
            let pass = self.decoder.pass(&tokens[first..end], std::slice::from_mut(&mut cache), Wanted::Last)?;
            // This waits for the device, and finds an overflow where it happens.
            let likeliest = self.likeliest(&pass)?;
            self.recorder.add_chunk(
                &self.decoder,
                end - first,
                start.elapsed(),
                settings.counts_routes.then_some(&pass),
            )?;
            if marks.contains(&end) {
                self.prefixes.keep(tokens[..end].to_vec(), cache.fork(device, end)?);
            }
            if end == tokens.len() {
                let token = self.draw(&pass, std::slice::from_mut(&mut member), settings)?.unwrap_or(likeliest)[0];
                self.recorder.add_prompt(&member.reply.completion, admitted.elapsed());
                return Ok((member, cache, token));
            }
        }
    }

    fn likeliest(&self, pass: &Pass) -> Result<Vec<u32>> {
        let places = self.decoder.device().find_largest(pass.logits.view())?;
        places.into_iter().collect::<Option<_>>().ok_or_else(|| self.decoder.model().overflow())
    }

    /// Each member's next token, unless decoding is greedy.
    fn draw(&self, pass: &Pass, members: &mut [Member], settings: &Settings) -> Result<Option<Vec<u32>>> {
        if settings.sampling.is_greedy() {
            return Ok(None);
        }
        let (logits, generators): (_, Vec<_>) =
            (self.decoder.download(pass)?, members.iter_mut().map(|member| &mut member.generator).collect());
        let rows = logits.par_chunks(pass.logits.width()).zip(generators);
        Ok(Some(rows.map(|(logits, generator)| settings.sampling.draw(logits, generator)).collect()))
    }

    fn accept(
        &self,
        Member { index, reply, .. }: &mut Member,
        token: u32,
        settings: &Settings,
        listener: Listener,
    ) -> Result<()> {
        reply.completion.tokens.push(token);
        if settings.stop_token.contains(&token) {
            reply.finish(Finish::Stop);
        } else if !settings.ignore_end && self.ends.contains(&token) {
            reply.finish(Finish::End);
        } else {
            reply.write(token, &settings.stop)?;
        }
        reply.is_finished |= reply.completion.tokens.len() == settings.max_tokens;
        if listener(*index, reply.take_new(&settings.stop)).is_break() && !reply.is_finished {
            reply.finish(Finish::Stop);
        }
        Ok(())
    }
}

/// What the caches will come to, with one more like them.
fn expected_bytes(members: &[Member], caches: &[Cache], settings: &Settings) -> u64 {
    let at_the_end = |(member, cache): (&Member, &Cache)| {
        let tokens = cache.tokens().max(member.reply.completion.prompt_tokens + settings.max_tokens.min(MOST_EXPECTED));
        cache.bytes().fixed + cache.bytes().growing / cache.tokens() as u64 * tokens as u64
    };
    let total: u64 = members.iter().zip(caches).map(at_the_end).sum();
    total + total / members.len().max(1) as u64
}
